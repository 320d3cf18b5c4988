"""Image sets must pickle, because DataLoader workers start by forkserver."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from builders import CIFAR_PREPROCESSING
from PIL import Image

from oodlab.data.io.arrays import ImageArrays, read_npz
from oodlab.data.io.file_sets import read_image_files
from oodlab.data.transforms.corruptions import Corruption
from oodlab.data.transforms.distortions import synthesize_outliers

IMAGES = np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8)


def measure_round_trip(image_set):
    """Assert that the pixels survive pickling, and return the size of the pickle in copies of `IMAGES`."""
    content = pickle.dumps([image_set, image_set.take_first(3)])
    assert pickle.loads(content)[0].read_pixels().equal(image_set.read_pixels())
    return round(len(content) / IMAGES.nbytes)


@pytest.mark.parametrize("prefer_resident", [False, True])
def test_array_set_and_derived_sets_pickle_pixels_once(prefer_resident):
    image_set = ImageArrays(IMAGES, np.arange(40) % 2).build_image_set("a", CIFAR_PREPROCESSING, prefer_resident)
    for derived_set in (image_set, Corruption("noise", 2).apply_to(image_set), synthesize_outliers(image_set)):
        assert measure_round_trip(derived_set) == 1


def test_streamed_file_set_pickles_only_paths(tmp_path, monkeypatch):
    paths = [tmp_path / f"{index}.png" for index in range(len(IMAGES))]
    for path, image in zip(paths, IMAGES, strict=True):
        Image.fromarray(image).save(path)
    assert measure_round_trip(read_image_files("a", paths, CIFAR_PREPROCESSING)) == 1
    monkeypatch.setattr("oodlab.data.io.file_sets.MAX_RESIDENT_BYTES", 0)
    assert measure_round_trip(read_image_files("a", paths, CIFAR_PREPROCESSING)) == 0


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_disk_array_pickles_path_that_another_process_can_open(tmp_path, monkeypatch, save):
    save(path := tmp_path / "a.npz", images=IMAGES)
    monkeypatch.setattr("oodlab.data.io.npz.MAX_LOADED_BYTES", 400)
    arrays = read_npz(path)
    assert measure_round_trip(arrays.build_image_set("a", CIFAR_PREPROCESSING)) == 0
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[5:7].sum())"
    stdout = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(arrays.images._array))
    assert int(stdout) == IMAGES[5:7].sum()
