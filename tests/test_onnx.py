"""Both forms of the ONNX graph. Each detector's export is tested with that detector."""

import inspect
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from builders import build_classifier, create_smooth_image
from PIL import ExifTags, Image, ImageCms

from oodlab import Guard, OodlabError
from oodlab.data.preprocessing import RESAMPLING_FILTERS, Preprocessing
from oodlab.detectors import BUILT_IN
from oodlab.scoring.calibration import Calibration
from oodlab.scoring.onnx_resize import build_resize_model

pytestmark = pytest.mark.xdist_group("onnx")
RESIZE_SETTINGS = {
    "nearest": {"crop_fraction": 0.875},
    "box": {"border": True, "mean": [0.2, 0.4, 0.6]},
    "bilinear": {"channels": 1, "legacy_decoding": True, "crop_fraction": 0.9},
    "hamming": {"crop_fraction": 1.2},
    "bicubic": {"max_aspect_ratio": 1.8, "crop_fraction": 0.875},
    "lanczos": {"resize_library": "transformers", "crop_fraction": 0.875},
    "mks2013": {"squash": True},
    "mks2021": {"max_aspect_ratio": 1},
}


@pytest.fixture(scope="module")
def export_onnx(onnxruntime):
    from oodlab.scoring.export import export_onnx

    return export_onnx


@pytest.fixture(scope="module")
def guard():
    """Its max_logit score grows with the input's magnitude, so unchecked pixels up to 255 would be known."""
    classifier, detector = build_classifier("mlp"), BUILT_IN["max_logit"]()
    classifier.preprocessing = replace(classifier.preprocessing, crop_fraction=0.875, max_aspect_ratio=1.8)
    uncalibrated = Guard(classifier, "max_logit", detector, Calibration.fit(np.arange(9.0), 0.5))
    scores = [verdict.score for verdict in uncalibrated.predict(map(create_smooth_image, range(199)))]
    calibration = replace(Calibration.fit(np.array(scores), 0.5), error_rate=0.1, confidence_threshold=0.01)
    return Guard(classifier, "max_logit", detector, calibration)


@pytest.fixture(scope="module")
def pixel_session(onnxruntime, export_onnx, guard, tmp_path_factory):
    export_onnx(guard, path := tmp_path_factory.mktemp("pixels") / "guard.onnx")
    return onnxruntime.InferenceSession(path)


@pytest.fixture(scope="module")
def image_graph(export_onnx, guard, tmp_path_factory):
    export_onnx(guard, path := tmp_path_factory.mktemp("image") / "guard.onnx", "image")
    return path


def test_out_of_range_pixels_are_never_known(guard, pixel_session):
    images = [create_smooth_image(seed) for seed in range(200, 220)]
    image, verdict = max(zip(images, guard.predict(images), strict=True), key=lambda pair: pair[1].score)
    valid = guard.classifier.preprocessing.resize_image(image).transpose(2, 0, 1) / np.float32(255)
    batch = np.stack([valid, valid * 255, (valid - 0.5) / 0.25, *[valid] * 5])
    batch[3:, 2, -1, -1] = np.nan, np.inf, -np.inf, 1.01, -0.01
    label, confidence, score, p_value, known, likely_wrong = pixel_session.run(None, {"pixels": batch})
    assert known.tolist() == [True] + [False] * 7 == (~likely_wrong).tolist()
    assert score.tolist() == [pytest.approx(verdict.score, abs=1e-5)] + [-np.inf] * 7
    assert (label[1:] == -1).all() and not confidence[1:].any() and not p_value[1:].any()


def test_black_and_white_are_in_range(pixel_session):
    pixels = np.zeros((2, 3, 32, 32), np.float32)
    pixels[1] = 1
    assert np.isfinite(pixel_session.run(["score"], {"pixels": pixels})).all()


def test_metadata_normalization_is_the_identity(pixel_session):
    preprocessing = json.loads(pixel_session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert (preprocessing["mean"], preprocessing["std"]) == ([0, 0, 0], [1, 1, 1])
    assert (preprocessing["size"], preprocessing["crop_fraction"]) == ([32, 32], 0.875)


@pytest.mark.parametrize("interpolation", RESAMPLING_FILTERS)
def test_resize_graph_equals_preprocessing(onnxruntime, interpolation):
    settings = {"mean": 0.5, "std": 0.25, "interpolation": interpolation} | RESIZE_SETTINGS[interpolation]
    preprocessing, generator = Preprocessing.from_values([24, 32], **settings), np.random.default_rng(0)
    session = onnxruntime.InferenceSession(ir.to_proto(build_resize_model(preprocessing)).SerializeToString())
    random_sizes = np.exp(generator.uniform(1, 5.5, (30, 2))).astype(int)
    for size in [(1, 1), (24, 32), (24, 90), (3, 400), (400, 3), *random_sizes]:
        image = generator.integers(0, 256, (*size, 3), np.uint8)
        expected = preprocessing.resize_image(Image.fromarray(image)).transpose(2, 0, 1) / np.float32(255)
        np.testing.assert_allclose(session.run(None, {"image": image})[0][0], expected, atol=1e-6, err_msg=str(size))


def write_varied_files(directory):
    def create_image(seed, size=(90, 60)):
        return create_smooth_image(seed).resize(size)

    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        create_image(orientation).save(directory / f"orientation_{orientation}.jpg", exif=exif)
    create_image(9, (640, 480)).save(directory / "large.jpg")
    create_image(10, (300, 40)).save(directory / "panorama.png")
    for mode, suffix in (("L", "png"), ("P", "gif"), ("CMYK", "jpg")):
        create_image(11).convert(mode).save(directory / f"{mode}.{suffix}")
    for mode in ("RGB", "L"):
        (transparent := create_image(12).convert(mode)).putalpha(create_image(13).convert("L"))
        transparent.save(directory / f"{mode}_alpha.png")
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"gXYZ", b"rXYZ").replace(b"tXYZ", b"gXYZ")
    for name, profile in (("swapped", swapped), ("invalid", b"no profile")):
        create_image(14).save(directory / f"{name}_profile.png", icc_profile=profile)
    return sorted(directory.iterdir())


def test_documented_client_gives_guard_verdicts(guard, image_graph, tmp_path, monkeypatch, capsys):
    (script,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/onnx.md").read_text(), re.DOTALL)
    paths, namespace = write_varied_files(tmp_path), {}
    monkeypatch.setattr(sys, "argv", ["client.py", str(image_graph), *map(str, paths)])
    exec(script, namespace)
    packages = {value.__name__.partition(".")[0] for value in namespace.values() if inspect.ismodule(value)}
    assert packages - sys.stdlib_module_names == {"onnxruntime", "numpy", "PIL"}
    verdicts = guard.predict(paths)
    assert {verdict.verdict for verdict in verdicts} == {"known", "unknown"}
    expected_lines = [f"{each.verdict}\t{each.p_value}\t{each.label}\t{each.path}" for each in verdicts]
    assert capsys.readouterr().out.splitlines() == expected_lines
    scores = [namespace["session"].run(["score"], {"image": namespace["read_image"](path)})[0][0] for path in paths]
    assert scores == pytest.approx([verdict.score for verdict in verdicts], abs=1e-6)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 40, 40), np.uint8), ((40, 40), np.uint8), ((0, 40, 3), np.uint8), ((40, 40, 3), float)]
)
def test_image_input_refuses_other_arrays(onnxruntime, image_graph, shape, dtype):
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument):
        onnxruntime.InferenceSession(image_graph).run(None, {"image": np.zeros(shape, dtype)})


def test_image_input_is_refused_above_8_bits(export_onnx, guard, tmp_path, monkeypatch):
    preprocessing = replace(guard.classifier.preprocessing, value_range=(0, 4095))
    monkeypatch.setattr(guard.classifier, "preprocessing", preprocessing)
    with pytest.raises(OodlabError, match=r"--input pixels, and pass \(value - 0\) / 4095"):
        export_onnx(guard, tmp_path / "guard.onnx", "image")


def test_wrong_resizing_writes_no_file(export_onnx, guard, tmp_path, monkeypatch):
    wrong_model = build_resize_model(replace(guard.classifier.preprocessing, squash=True))
    monkeypatch.setattr("oodlab.scoring.export.build_resize_model", lambda preprocessing: wrong_model)
    with pytest.raises(OodlabError, match="resizes differently"):
        export_onnx(guard, tmp_path / "guard.onnx", "image")
    assert not list(tmp_path.iterdir())
