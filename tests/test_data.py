import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from oodlab.data.image_set import ImageSet
from oodlab.data.io.arrays import read_npz
from oodlab.data.labeled_dataset import open_builtin_dataset
from oodlab.data.preprocessing import Preprocessing
from oodlab.data.transforms.augmentation import crop_and_flip
from oodlab.errors import OodlabError

MNIST = Preprocessing.from_values(28, 0, 1, channels=1)


def create_random_images(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


@given(st.integers(20, 300), st.integers(20, 300), st.sampled_from([1.0, 0.875, 0.95]))
def test_resizing_matches_torchvision(width, height, fraction):
    pil_image = Image.fromarray(create_random_images(height, width, 3))
    expected = transforms.CenterCrop(32)(transforms.Resize(int(32 / fraction))(pil_image))
    actual = Preprocessing.from_values(32, 0, 1, crop_fraction=fraction).resize_image(pil_image)
    assert np.abs(actual.astype(int) - np.asarray(expected)).max() <= 1


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: a.transpose(0, 3, 1, 2),
        lambda a: a / 255,
        lambda a: a.astype(np.int64),
        lambda a: a.astype(np.uint16) * 257,
        lambda a: np.concatenate([a, np.full_like(a[..., :1], 255)], -1),
    ],
)
def test_array_layouts_and_dtypes_give_same_pixels(tmp_path, convert):
    images = create_random_images(2, 8, 6, 3)
    np.savez(tmp_path / "a.npz", images=convert(images))
    actual = read_npz(tmp_path / "a.npz").build_image_set("a", Preprocessing.from_values([8, 6], 0, 1)).read_pixels()
    torch.testing.assert_close(actual, ImageSet.from_array("a", images).read_pixels())


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": np.full((2, 8, 8), 200.0)}, r"must lie in \[0, 1\]"),
        ({"images": np.full((2, 8, 8), np.nan)}, "every image contains NaN"),
        ({"images": np.zeros((0, 8, 8))}, "no images"),
        ({"images": np.zeros((2, 64))}, "N×H×W"),
        ({"images": np.zeros((2, 8, 8)), "labels": [1]}, "2 images but labels"),
        ({"images": np.array([{}])}, "not a readable"),
        ({"x": 1, "y": 2}, "named 'images'"),
    ],
)
def test_invalid_npz_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(OodlabError, match=message):
        read_npz(tmp_path / "a.npz").build_image_set("a", MNIST)


def test_benchmarks_hold_out_the_first_thousand_test_images(tmp_path):
    (tmp_path / "mnist").mkdir()
    np.savez(tmp_path / "mnist" / "test.npz", images=create_random_images(1010, 28, 28), labels=np.arange(1010) % 10)
    splits = (
        open_builtin_dataset("mnist", tmp_path).split(MNIST).map_splits(lambda images: images.select_subset(slice(20)))
    )
    ids = [part.ids.tolist() for part in (splits.validation, splits.calibration, splits.test)]
    assert ids == [list(range(20)), list(range(500, 520)), list(range(1000, 1010))]


def test_crop_and_flip_samples_exactly_all_windows():
    torch.manual_seed(0)
    image = torch.arange(1.0, 25).view(1, 2, 3, 4)
    padded = torch.nn.functional.pad(image[0], (1,) * 4)
    windows = [padded[:, y : y + 3, x : x + 4] for y in range(3) for x in range(3)]
    expected = {tuple(w.flatten().tolist()) for window in windows for w in (window, window.flip(2))}
    assert {tuple(row) for row in crop_and_flip(image.repeat(400, 1, 1, 1), 1, True).flatten(1).tolist()} == expected
