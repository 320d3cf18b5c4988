import pickle

import numpy as np
import pytest
from builders import CIFAR_PREPROCESSING

from oodlab.data.builtin.sources import SOURCES
from oodlab.data.image_set import ImageSet
from oodlab.data.ood_sets import OOD_SET_BUILDERS, OodSetRequest
from oodlab.data.preprocessing import Preprocessing
from oodlab.data.suite import assign_set_names

MNIST_PREPROCESSING = Preprocessing.from_values(28, 0, 1, channels=1)


@pytest.fixture(scope="module")
def build_set(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("prepared")
    for key in SOURCES:
        (data_directory / key).parent.mkdir(exist_ok=True)
        size = 36 if "crop" in key else 64
        images = np.random.default_rng(0).integers(256, size=(12, size, size, 3), dtype=np.uint8).clip(1)
        np.savez(data_directory / f"{key}.npz", images=255 * (images[..., 0] > 99) if "omniglot" in key else images)
    train_set = ImageSet.from_array("id", np.full((3, 32, 32, 3), 51, np.uint8))
    return lambda name, preprocessing=CIFAR_PREPROCESSING, limit=None: OOD_SET_BUILDERS[name](
        OodSetRequest(name, preprocessing, data_directory, limit, 50, lambda: train_set)
    )


@pytest.mark.parametrize("name", OOD_SET_BUILDERS)
def test_set_is_seeded_and_limit_selects_prefix(build_set, name):
    size = 36 if name.endswith("_crop") else 32
    prefix, pixels = build_set(name, limit=4).read_pixels(), build_set(name, limit=9).read_pixels()
    assert prefix.shape == (4, 3, size, size) and prefix.equal(pixels[:4])


@pytest.mark.parametrize("name", OOD_SET_BUILDERS)
def test_set_is_picklable(build_set, name):
    images = build_set(name, limit=3)
    assert pickle.loads(pickle.dumps(images)).read_pixels().equal(images.read_pixels())


def test_gaussian_noise_statistics(build_set):
    names = ("gaussian", "gaussian_unclipped", "gaussian_around_mean")
    clipped, standard, around = (build_set(name).read_pixels() for name in names)
    assert [(clipped == bound).float().mean() for bound in (0, 1)] == pytest.approx([0.3085] * 2, abs=0.01)
    assert [standard.mean(), standard.std(), around.mean(), around.std()] == pytest.approx([0, 1, 0.2, 0.5], abs=0.01)


def test_odin_crops_have_two_pixel_border(build_set):
    crops = build_set("tinyimagenet_crop").read_pixels()
    assert (crops[..., 2:-2, 2:-2] > 0).all() and (crops > 0).sum() == 12 * 3 * 32 * 32


def test_omniglot_is_inverted_and_binary_unless_antialiased(build_set):
    binary, antialiased = (
        build_set(name, MNIST_PREPROCESSING).read_pixels() for name in ("omniglot", "omniglot_antialiased")
    )
    assert binary.unique().tolist() == [0, 1] and len(antialiased.unique()) > 50
    assert [binary.mean(), antialiased.mean()] == pytest.approx([100 / 256] * 2, abs=0.02)


def test_transformed_set_keeps_source_hashes(build_set):
    assert (build_set("places").image_hashes == build_set("places_nearest").image_hashes).all()


def test_set_names_are_unique_for_equal_stems():
    names = assign_set_names(["/x/a/test.npz", "/x/b/test.npz", "/x/cats.npz", "/x/id", "uniform"])
    assert list(names.values()) == ["a/test", "b/test", "cats", "x/id", "uniform"]
