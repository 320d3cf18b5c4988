"""A high-bit-depth data set is scaled by one range, which its training split determines."""

import json
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
import yaml
from builders import read_scores
from conftest import ROOT
from PIL import Image
from sklearn.datasets import load_digits

from oodlab import Guard, OodlabError, evaluate
from oodlab.data.image_set import hash_images
from oodlab.data.io.arrays import read_npz
from oodlab.data.io.file_sets import read_image_files
from oodlab.data.preprocessing import Preprocessing
from oodlab.data.user_images import open_user_dataset
from oodlab.data.value_range import check_value_range, estimate_value_range, split_with_value_range
from oodlab.runs.run_directory import read_config

IMAGES = np.random.default_rng(0).integers(256, size=(60, 8, 8, 1))
LABELS = np.arange(60) % 2
PREPROCESSING = Preprocessing.from_values(8, 0.5, 0.25, channels=1)


def write_tiff_files(root, images, labels=LABELS):
    paths = [root / str(label) / f"{index:03}.tif" for index, label in enumerate(labels[: len(images)])]
    for path, image in zip(paths, images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(path, image.squeeze(), photometric="minisblack")
    return paths


def write_npz(path, images, labels=LABELS):
    np.savez(path, images=images, labels=labels[: len(images)])
    return path


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        (IMAGES.astype(np.uint8), None),
        (IMAGES.astype(np.int32), None),
        (IMAGES / 255, None),
        (IMAGES * 4, (0, 1023)),
        (IMAGES * 12 + 200, (0, 4095)),
        (IMAGES * 257, (0, 65535)),
        (IMAGES * 2**24, (0, 2**32 - 1)),
        (IMAGES * 8 + 29_000, (29_000, 31_040)),
        (IMAGES * 16 - 1024, (-1024, 3056)),
        (IMAGES * 0.9, (0.0, 255.0)),
        (IMAGES / 8 + 273, (273.0, 304.875)),
        (IMAGES / 2**20, (0.0, 255 / 2**20)),
    ],
)
def test_estimated_range_is_bit_depth_or_extremes(images, expected):
    assert repr(estimate_value_range(images)) == repr(expected)


def test_hot_pixels_and_outlier_images_do_not_widen_range():
    images = (IMAGES * 16).astype(np.float32)
    images[:, 3, 3], images[0], images[1, 0, 0], images[2, :2] = 65535, 60_000, np.nan, -9999
    assert estimate_value_range(images) == (0, 4095)


@pytest.mark.parametrize("is_resident", [True, False])
@pytest.mark.parametrize(("black", "white", "dtype"), [(0, 1023, "u2"), (-1024, 3071, "i2"), (290.0, 310.0, "f4")])
def test_files_and_npz_give_same_pixels_and_hashes(tmp_path, monkeypatch, is_resident, black, white, dtype):
    if not is_resident:
        for setting in ("file_sets.MAX_RESIDENT_BYTES", "arrays.MAX_RESIDENT_BYTES"):
            monkeypatch.setattr(f"oodlab.data.io.{setting}", 0)
    values = (black + (white - black) * IMAGES / 255).astype(dtype)
    write_tiff_files(tmp_path / "files", values)
    hashes = []
    for source in (tmp_path / "files", write_npz(tmp_path / "a.npz", values)):
        preprocessing, splits = split_with_value_range(open_user_dataset(source, 0, [], False), PREPROCESSING)
        assert preprocessing.value_range == (black, white)
        rows = [int(name[-7:-4]) if source.is_dir() else name for name in splits.test.ids]
        expected = (values[rows].astype(float) - black) / (white - black)
        np.testing.assert_allclose(splits.test.read_pixels().permute(0, 2, 3, 1), expected, atol=1e-6)
        parts = (splits.train, splits.validation, splits.calibration, splits.test)
        hashes.append({image_hash for part in parts for image_hash in part.image_hashes})
    assert hashes[0] == hashes[1] and len(hashes[0]) == 60


def test_held_out_images_do_not_select_range(tmp_path):
    write_tiff_files(tmp_path / "train", (IMAGES[:30] + 1000).astype(np.uint16))
    write_tiff_files(tmp_path / "test", (IMAGES[30:] * 2 + 900).astype(np.uint16))
    dataset = open_user_dataset(tmp_path, 0, [], False)
    assert split_with_value_range(dataset, PREPROCESSING)[0].value_range == (1000, 1255)
    configured = replace(PREPROCESSING, value_range=(0, 2000))
    assert split_with_value_range(dataset, configured)[0] == configured


def test_unknown_scale_is_refused_for_external_weights_and_8_bit_models(tmp_path):
    paths = write_tiff_files(tmp_path / "files", values := (IMAGES * 16).astype(np.uint16))
    with pytest.raises(OodlabError, match=r"model.value_range=\[0,4095\]"):
        check_value_range(open_user_dataset(tmp_path / "files", 0, [], True), PREPROCESSING, np.array(paths))
    with pytest.raises(OodlabError, match=r"Cannot scale 60 files .*model.value_range"):
        read_image_files("ood", paths, PREPROCESSING)
    with pytest.raises(OodlabError, match="Set value_range"):
        read_npz(write_npz(tmp_path / "a.npz", values)).build_image_set("ood", PREPROCESSING)


def test_npz_fourth_band_is_refused_unless_configured(tmp_path):
    values = np.concatenate([IMAGES, IMAGES, IMAGES, IMAGES[::-1] // 4], axis=3).astype(np.uint8)
    arrays, preprocessing = read_npz(write_npz(tmp_path / "a.npz", values)), Preprocessing.from_values(8, 0, 1)
    with pytest.raises(OodlabError, match="fourth_band"):
        arrays.build_image_set("a", preprocessing)
    color, alpha = values[..., :3] / 255, values[..., 3:] / 255
    for fourth_band, expected in (("ignore", color), ("alpha", color * alpha + 1 - alpha)):
        pixels = arrays.build_image_set("a", replace(preprocessing, fourth_band=fourth_band)).read_pixels()
        np.testing.assert_allclose(pixels.permute(0, 2, 3, 1), expected, atol=1e-6)


def test_npz_image_with_nan_is_excluded(tmp_path):
    values = IMAGES / 255
    values[7, 0, 0] = np.nan
    image_set = read_npz(write_npz(tmp_path / "a.npz", values)).build_image_set("a", PREPROCESSING, True)
    assert list(image_set.unreadable) == ["a[7]"] and (image_set.labels == np.delete(LABELS, 7)).all()
    np.testing.assert_allclose(image_set.read_pixels()[:, 0], np.delete(values, 7, 0)[..., 0], atol=1e-6)


def test_8_bit_hash_is_of_stored_pixels_before_icc_profile(tmp_path):
    pixels = IMAGES.reshape(-1, 8, 8, 3)[0].astype(np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "a.png", icc_profile=imagecodecs.cms_profile("adobergb"))
    assert read_image_files("a", [path], PREPROCESSING).image_hashes == hash_images([pixels])


def test_run_saves_value_range_for_ood_sets_and_predict(run_command, run_failing_command, tmp_path, capsys):
    digits = load_digits()
    images, labels = np.rint(digits.images * 255 / 16).astype(np.uint8), digits.target
    thermal, ood_images = 29_000 + images * np.uint16(8), images[labels == 7][:20]
    id_path = write_npz(tmp_path / "id.npz", thermal[labels < 2], labels[labels < 2])
    ood_paths = sorted(write_tiff_files(tmp_path / "ood", thermal[labels == 7][:20], [0] * 20))
    overrides = ("data=folder", f"data.path={id_path}", f"ood.test=[{tmp_path / 'ood'}]", "model=mlp", "cache.dir=null")
    run = run_command("train", *overrides, "trainer.max_epochs=4", "detectors=[msp]", out=tmp_path / "run")

    guard, scores = Guard.load(run), read_scores(run)
    assert guard.classifier.preprocessing.value_range == (29_000, 31_040)
    assert scores.query("set == 'id'").eval("label == prediction").mean() > 0.95
    expected = pytest.approx([verdict.score for verdict in guard.predict(ood_images)], abs=1e-5)
    assert scores.query("set == 'ood'").sort_values("id")["msp"].tolist() == expected
    assert [verdict.score for verdict in guard.predict(ood_paths)] == expected

    write_tiff_files(tmp_path / "signed", ood_images.astype(np.int16) - 100, [0] * 20)
    capsys.readouterr()
    run_command("predict", run, tmp_path / "signed", "--value-range", -100, 155, "--format", "jsonl")
    assert [json.loads(line)["score"] for line in capsys.readouterr().out.splitlines()] == expected
    rerun = run_command("evaluate", f"run={run}", "model.value_range=[28000,32000]", out=tmp_path / "rerun")
    assert Guard.load(rerun).classifier.preprocessing.value_range == (28_000, 32_000)

    model = (f"weights={run / 'checkpoints' / 'classifier.ckpt'}", "model.mean=0.5", "model.std=0.25")
    message = run_failing_command("evaluate", *overrides, *model, "model.classes=[0,1]", out=tmp_path / "external")
    assert "model.value_range=[29000,31040]" in message


def test_run_started_by_0_2_0_resumes_with_its_decoding(tmp_path):
    config = yaml.safe_load((ROOT / "tests" / "stored" / "format_1_muon" / "config.yaml").read_text())
    config["data"] |= {"name": "folder", "path": "scans"}
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / "config.yaml").write_text(yaml.safe_dump(config))
    preprocessing = Preprocessing.from_values(
        **read_config(tmp_path / "0").model.get_preprocessing_arguments() | {"size": 8, "mean": 0, "std": 1}
    )
    write_tiff_files(tmp_path / "scans", (IMAGES * 16).astype(np.uint16))
    preprocessing, splits = split_with_value_range(open_user_dataset(tmp_path / "scans", 0, [], False), preprocessing)
    assert preprocessing.value_range is None and splits.train.read_pixels().max() == 15 / 255


def test_evaluate_scales_arrays_once_by_configured_range(tmp_path):
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))
    values = (IMAGES[..., 0] * 16).astype(np.uint16)
    overrides = ["model.value_range=[0,4080]", "detectors=[msp]", "guard.accept=null", "cache.dir=null"]
    inputs = {"size": 8, "mean": 0, "std": 1, "classes": ["a", "b"], "overrides": overrides}
    evaluate(network, (values[:50], LABELS[:50]), {"ood": values[50:]}, **inputs, out=tmp_path)
    expected = network(torch.tensor(IMAGES / 255).float()).softmax(1).amax(1).detach().numpy()
    scores = read_scores(tmp_path)
    rows = scores["id"].astype(int) + 50 * (scores["set"] == "ood")
    np.testing.assert_allclose(scores["confidence"], expected[rows], atol=1e-5)
