"""`Guard.predict` gives one verdict per image, which depends only on the image's values."""

import io
import tempfile
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageSequence
from torch import nn

from oodlab import Guard, OodlabError
from oodlab.data.io.python_inputs import ImageLoader, collect_images
from oodlab.data.preprocessing import Preprocessing
from oodlab.detectors import BUILT_IN
from oodlab.models.architectures import Architecture
from oodlab.models.classifier import Classifier
from oodlab.scoring.calibration import Calibration

RGB = np.random.default_rng(0).integers(256, size=(5, 8, 8, 3), dtype=np.uint8)
GRAY = RGB[..., 0]
RGB_PREPROCESSING = Preprocessing.from_values(8, 0.5, 0.25)


def build_guard(channels=3, **fields):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Linear(64 * channels, 4))
    preprocessing = Preprocessing.from_values(8, 0.5, 0.25, channels, **fields)
    classifier = Classifier(network, preprocessing, list("abcd"), Architecture("custom")).eval()
    (detector := BUILT_IN["energy"]()).attach(classifier)
    return Guard(classifier, "energy", detector, Calibration.fit(np.linspace(0, 3, 40), 0.9), "cpu")


@pytest.fixture(scope="module")
def guard():
    return build_guard()


def compute_scores(guard, images, **options):
    return [verdict.score for verdict in guard.predict(images, **options)]


def assert_same_scores(guard, images, expected_images, **options):
    expected = compute_scores(guard, expected_images)
    assert None not in expected and compute_scores(guard, images, **options) == pytest.approx(expected, abs=1e-5)


def load_pixels(image, preprocessing=RGB_PREPROCESSING):
    (loaded,) = ImageLoader(preprocessing).load_images(image)
    assert loaded.reason is None
    return loaded.pixels


def encode_with_pillow(array, format="PNG", **options):
    Image.fromarray(array).save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def encode_tiff(array, **options):
    photometric = "minisblack" if array.ndim == 2 else "rgb"
    tifffile.imwrite(buffer := io.BytesIO(), array, **{"photometric": photometric} | options)
    return buffer.getvalue()


def encode_ppm(array, max_value=65535):
    return b"P%d 8 8 %d\n" % (5 if array.ndim == 2 else 6, max_value) + array.astype(">u2").tobytes()


@pytest.mark.parametrize("image", [GRAY[0], RGB[0]], ids=["gray", "rgb"])
@pytest.mark.parametrize(
    ("dtype", "black", "step"),
    [("u2", 0, 4), ("u2", 0, 16), ("u2", 29_000, 1), (">u2", 0, 257), ("i2", -1024, 16), ("i1", -128, 1),
     ("u4", 0, 2**24), ("i4", -(2**30), 2), ("f2", -4.0, 1 / 32), ("f4", 273.0, 0.125), ("f8", 0.0, 1e-9)],
)  # fmt: skip
def test_files_and_arrays_use_saved_value_range(image, dtype, black, step):
    guard = build_guard(value_range=(black, black + 255 * step))
    values = (black + step * image.astype(np.int64)).astype(dtype)
    inputs = [values, encode_tiff(values), encode_tiff(values, compression="lzw", tile=(16, 16))]
    if image.ndim == 3:
        inputs.append(encode_tiff(values.transpose(2, 0, 1), planarconfig="separate"))
    if dtype == "u2":
        inputs += [imagecodecs.png_encode(values), encode_ppm(values)]
    assert_same_scores(guard, inputs, [image] * len(inputs))


@pytest.mark.parametrize("image", [GRAY[0], RGB[0]], ids=["gray", "rgb"])
def test_8_bit_guard_scales_unambiguous_values(guard, image):
    wide = image.astype(np.uint16)
    inputs = [wide, imagecodecs.png_encode(wide), encode_tiff(wide.astype(np.int32)), encode_tiff(image / 255)]
    inputs += [imagecodecs.png_encode(wide * 257), encode_ppm(wide * 16, max_value=255 * 16)]
    assert_same_scores(guard, inputs, [image] * len(inputs))
    assert_same_scores(guard, wide // 16 * 257, image // 16)
    for verdict in guard.predict([wide * 16, imagecodecs.png_encode(wide * 16)]):
        assert verdict.verdict == "unreadable" and "Set value_range" in verdict.reason


def test_16_bit_guard_accepts_scaled_floats_and_keeps_dark_images_dark():
    guard = build_guard(value_range=(0, 65535))
    assert_same_scores(guard, [RGB[0] / 255, RGB[0] * np.uint16(257)], [RGB[0]] * 2)
    assert load_pixels(RGB[0].astype(np.uint16), guard.classifier.preprocessing) == pytest.approx(RGB[0] / 65535)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_tiff_orientation_matches_pillow(guard, orientation):
    tags, image = [(274, "H", 1, orientation)], RGB[0, :6]
    expected = np.asarray(Image.open(io.BytesIO(encode_tiff(image, extratags=tags))))
    assert_same_scores(guard, encode_tiff(image * np.uint16(257), extratags=tags), expected)


def test_16_bit_alpha_and_inverted_gray_are_decoded():
    rgba = np.dstack([RGB[0], GRAY[1]]) * np.uint16(257)
    alpha = GRAY[1, ..., None] / 255
    premultiplied = np.dstack([rgba[..., :3] * alpha, rgba[..., 3]]).astype(np.uint16)
    for content in (imagecodecs.png_encode(rgba), encode_tiff(rgba), encode_tiff(premultiplied, extrasamples=[1])):
        assert load_pixels(content) == pytest.approx(RGB[0] / 255 * alpha + 1 - alpha, abs=1e-4)
    inverted = encode_tiff((255 - GRAY[0]) * np.uint16(257), photometric="miniswhite")
    assert (load_pixels(inverted) == GRAY[0, ..., None]).all()


def test_guard_saved_by_0_2_0_keeps_its_decoding():
    directory = ROOT / "tests" / "stored" / "format_1"
    guard, values = Guard.load(directory), GRAY[0] * np.uint16(16)
    assert_same_scores(guard, encode_with_pillow(values), (values >> 8).astype(np.uint8))
    assert_same_scores(guard, np.stack([values, values // 16]), np.stack([values, values // 16]) / 65535)
    assert_same_scores(guard, encode_with_pillow(RGB[0], icc_profile=imagecodecs.cms_profile("adobergb")), RGB[0])
    assert_same_scores(guard, np.dstack([RGB[0], 0 * GRAY[0]]), np.full((8, 8), 255, np.uint8))
    assert_same_scores(Guard.load(directory, value_range=(0, 4080)), encode_with_pillow(values), GRAY[0])


def convert_srgb_to_adobe_rgb(pixels):
    """By the formulas of IEC 61966-2-1 and Adobe RGB (1998)."""
    linear = np.where(pixels <= 0.04045, pixels / 12.92, ((pixels + 0.055) / 1.055) ** 2.4)
    return (linear @ np.array([[0.71516, 0.28484, 0], [0, 1, 0], [0, 0.04117, 0.95883]]).T) ** (256 / 563)


def test_icc_profile_is_applied():
    image, profile = RGB[0] // 2 + 64, imagecodecs.cms_profile("adobergb")
    adobe = convert_srgb_to_adobe_rgb(image / 255)
    values = np.rint(255 * adobe).astype(np.uint8)
    assert np.abs(values.astype(int) - image).mean() > 4
    inputs = [
        encode_with_pillow(values, format, icc_profile=profile, lossless=True) for format in ("PNG", "TIFF", "WEBP")
    ]
    inputs += [Image.open(io.BytesIO(inputs[0])), encode_tiff((65535 * adobe).astype(np.uint16), iccprofile=profile)]
    for source in inputs:
        assert np.abs(load_pixels(source).astype(int) - image).max() <= 3


def test_gray_icc_profile_is_applied():
    linear = np.linspace(20, 255, 64).astype(np.uint8).reshape(8, 8)
    content = encode_with_pillow(linear, icc_profile=imagecodecs.cms_profile("gray", gamma=1.0))
    assert load_pixels(content)[..., 0] == pytest.approx(255 * (1.055 * (linear / 255) ** (1 / 2.4) - 0.055), abs=1.5)


def test_srgb_and_invalid_icc_profiles_change_no_pixel():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in (srgb, srgb[:200], imagecodecs.cms_profile("gray")):
        assert (load_pixels(encode_with_pillow(RGB[0], icc_profile=profile)) == RGB[0]).all()


def test_fourth_band_is_refused_unless_opaque_or_configured(guard):
    four_bands, alpha = np.dstack([RGB[0], GRAY[1]]), GRAY[1, ..., None] / 255
    inputs = [four_bands, encode_tiff(four_bands, extrasamples=["unspecified"])]
    assert all(verdict.verdict == "unreadable" and "fourth_band" in verdict.reason for verdict in guard.predict(inputs))
    assert_same_scores(build_guard(fourth_band="ignore"), inputs, [RGB[0]] * 2)
    assert_same_scores(build_guard(fourth_band="alpha"), inputs, [RGB[0] / 255 * alpha + 1 - alpha] * 2)
    assert_same_scores(guard, np.asarray(Image.fromarray(RGB[0]).convert("RGBA")), RGB[0])


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "WEBP", "AVIF"])
def test_multi_frame_file_is_unreadable_and_its_frames_are_scored(guard, format):
    content = encode_with_pillow(GRAY[0], format, save_all=True, append_images=[*map(Image.fromarray, GRAY[1:])])
    for verdict in guard.predict([content, Image.open(io.BytesIO(content))]):
        assert verdict.verdict == "unreadable" and "has 5 frames" in verdict.reason
    frames = [frame.copy() for frame in ImageSequence.Iterator(Image.open(io.BytesIO(content)))]
    assert_same_scores(guard, ImageSequence.Iterator(Image.open(io.BytesIO(content))), frames)
    assert guard.predict(iter([Image.open(io.BytesIO(content))]))[0].reason == "frame 1 of 5 frames"


@pytest.mark.parametrize(("strides", "flag"), [((1, 2, 4), 0), ((1, 2, 4), 1), ((4, 1), 1)])
def test_tiff_thumbnails_and_pyramid_levels_are_not_frames(guard, strides, flag):
    with tifffile.TiffWriter(buffer := io.BytesIO()) as writer:
        for stride in strides:
            writer.write(RGB[0, ::stride, ::stride], photometric="rgb", subfiletype=flag * (stride > 1))
    inputs = [buffer, Image.open(io.BytesIO(buffer.getvalue()))] if strides[0] == 1 else [buffer]
    assert_same_scores(guard, inputs, [RGB[0]] * len(inputs))


def test_truncated_16_bit_file_is_unreadable(guard):
    values = RGB[0] * np.uint16(257)
    contents = [encode_tiff(values), encode_tiff(values, compression="lzw"), imagecodecs.png_encode(values)]
    verdicts = guard.predict([content[:-60] for content in (*contents, encode_ppm(values))])
    assert [verdict.reason for verdict in verdicts] == ["truncated or damaged"] * 4


def test_iterator_item_is_read_before_next_is_requested(guard, tmp_path):
    array, tensor, buffer = np.empty_like(RGB[0]), torch.empty(3, 8, 8), bytearray()

    def generate_frames():
        for image in RGB:
            array[:], tensor[:], buffer[:] = (
                image,
                torch.tensor(image / 255).permute(2, 0, 1),
                encode_with_pillow(image),
            )
            (path := tmp_path / "frame.png").write_bytes(buffer)
            with Image.open(path) as pil_image, path.open("rb") as file:
                yield from (array, tensor, buffer, path, [path], pil_image, file)

    assert_same_scores(guard, generate_frames(), RGB.repeat(7, axis=0))


def test_file_object_is_read_from_start(guard):
    with tempfile.NamedTemporaryFile() as file:  # a proxy, not a subclass of `io.IOBase`
        file.write(encode_with_pillow(RGB[0]))
        assert_same_scores(guard, file, RGB[0])


def test_invalid_image_is_unreadable_and_others_are_scored(guard):
    batch = RGB[:3] / 255
    batch[0, 1, 1], batch[2, 1, 1] = np.nan, np.inf
    empty_images = [Image.new("RGB", (0, 0)), RGB[0, :0], RGB[0, :, :0], GRAY[0, :0], torch.zeros(3, 0, 8), b""]
    verdicts = guard.predict([RGB[0], *empty_images, RGB[:0], b"text", batch])
    reasons = [verdict.reason and verdict.reason.split()[0] for verdict in verdicts]
    assert reasons == [None, *["empty"] * 6, "not", "contains", None, "contains"]
    assert [verdict.verdict == "unreadable" for verdict in verdicts] == [bool(reason) for reason in reasons]
    assert [verdicts[0].score, verdicts[-2].score] == pytest.approx(compute_scores(guard, RGB[:2]))


@pytest.mark.parametrize("images", [None, 3, {"a": RGB}, io.StringIO("a"), RGB.ravel(), RGB[None], RGB * 1j])
def test_unsupported_input_is_refused(guard, images):
    with pytest.raises(OodlabError, match=r"Expected|binary mode"):
        guard.predict(images)


@pytest.mark.parametrize("channels", [1, 3])
def test_ambiguous_shape_requires_layout(channels):
    guard, planes = build_guard(channels), RGB[0].transpose(2, 0, 1)
    for array in (planes, GRAY[:4], torch.tensor(GRAY[:4])):
        with pytest.raises(OodlabError, match=r"can be read as C×H×W or N×H×W\. Pass layout="):
            guard.predict(array)
    assert_same_scores(guard, planes, RGB[0], layout="CHW")
    assert_same_scores(guard, planes, list(planes), layout="NHW")
    dataset = torch.utils.data.TensorDataset(torch.tensor(planes[None]))
    assert len(collect_images(dataset, guard.classifier.preprocessing)) == 1


SIDES = st.sampled_from([1, 2, 3, 4, 5, 8, 11])
CONVERSIONS = {
    "uint8": lambda array: array,
    "int64": lambda array: array.astype(np.int64),
    "uint16": lambda array: array * np.uint16(257),
    "float32": lambda array: array / np.float32(255),
    "big-endian": lambda array: (array / 255).astype(">f8"),
    "fortran": np.asfortranarray,
    "negative strides": lambda array: array[::-1].copy()[::-1],
    "tensor": torch.tensor,
}


@settings(max_examples=400)
@given(SIDES, SIDES, SIDES, st.sampled_from(["HW", "HWC", "CHW", "NHW", "NHWC", "NCHW"]), st.data())
def test_array_gives_expected_pixels_or_named_refusal(count, height, width, layout, data):
    channels = data.draw(st.sampled_from([1, 3])) if "C" in layout else 1
    model_channels, conversion = data.draw(st.sampled_from([1, 3])), data.draw(st.sampled_from(list(CONVERSIONS)))
    shape = (count if "N" in layout else 1, height, width, channels)
    images = np.random.default_rng(0).integers(2, 255, shape, dtype=np.uint8)
    array = CONVERSIONS[conversion](np.einsum(f"NHWC->{layout}", images).copy())
    preprocessing = replace(RGB_PREPROCESSING, mean=(0.5,) * model_channels, std=(0.5,) * model_channels)
    expected = [preprocessing.resize_image(Image.fromarray(x[..., 0] if channels == 1 else x)) for x in images]

    def assert_expected_pixels(loader):
        pixels = [image.pixels for image in loader.load_images(array)]
        np.testing.assert_allclose([x if x.dtype == np.uint8 else x * 255 for x in pixels], expected, atol=1e-3)

    assert_expected_pixels(ImageLoader(preprocessing, (layout,)))
    is_rgb_tensor = conversion == "tensor" and count == model_channels == 3
    if layout == "NHW" and (width in (1, 3, 4) or is_rgb_tensor):
        return  # by the documented conventions, these shapes mean H × W × C and C × H × W
    try:
        assert_expected_pixels(ImageLoader(preprocessing))
    except OodlabError as error:
        assert "Pass layout=" in str(error) and (min(height, width) <= 4 or array.shape[0] in (3, 4))
