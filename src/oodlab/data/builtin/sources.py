"""The built-in data sets, each downloaded once and prepared as `DATA_DIR/NAME/SPLIT.npz`."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tarfile import TarError

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from oodlab.data.builtin.downloads import Archive, fetch_archive
from oodlab.data.builtin.readers import Arrays, read_cifar, read_images, read_mnist, read_svhn
from oodlab.errors import OodlabError
from oodlab.files import remove_partial_files, write_atomically

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """The `archives` of one split, and the function that reads their paths into arrays."""

    archives: list[Archive]
    read: Callable[..., Arrays]


def _build_image_source(url: str, md5: str, directory: str, mode: str = "RGB", side: int | None = None) -> Source:
    return Source([Archive(url, md5)], partial(read_images, directory=directory, mode=mode, side=side))


_MNIST = "https://ossci-datasets.s3.amazonaws.com/mnist"
_CIFAR10 = Archive("https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a")
_CIFAR100 = Archive("https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85")

SOURCES = {
    "mnist/train": Source(
        [
            Archive(f"{_MNIST}/train-images-idx3-ubyte.gz", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
            Archive(f"{_MNIST}/train-labels-idx1-ubyte.gz", "d53e105ee54ea40749a09fcbcd1e9432"),
        ],
        read_mnist,
    ),
    "mnist/test": Source(
        [
            Archive(f"{_MNIST}/t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3"),
            Archive(f"{_MNIST}/t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c"),
        ],
        read_mnist,
    ),
    "cifar10/train": Source([_CIFAR10], partial(read_cifar, classes=10, train=True)),
    "cifar10/test": Source([_CIFAR10], partial(read_cifar, classes=10, train=False)),
    "cifar100/train": Source([_CIFAR100], partial(read_cifar, classes=100, train=True)),
    "cifar100/test": Source([_CIFAR100], partial(read_cifar, classes=100, train=False)),
    "svhn/test": Source(
        [Archive("http://ufldl.stanford.edu/housenumbers/test_32x32.mat", "eb5a983be6a315427106f1b164d9cef3")],
        read_svhn,
    ),
    "omniglot/test": _build_image_source(
        "https://raw.githubusercontent.com/brendenlake/omniglot/master/python/images_background.zip",
        "68d2efa1b9178cc56df9314c21c6e718",
        directory="images_background",
        mode="L",
    ),
    "notmnist/test": _build_image_source(
        "https://zenodo.org/record/8274268/files/notMNIST_small.zip",
        "3de91fb69221d9c2d5c57387101ebc6c",
        directory="notMNIST_small",
        mode="L",
    ),
    "tinyimagenet/test": _build_image_source(
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
        "90528d7ca1a48142e341f4ef8d21d0de",
        directory="tiny-imagenet-200/test/images",
    ),
    "places/val": _build_image_source(
        "http://data.csail.mit.edu/places/places365/val_256.tar",
        "e27b17d8d44f4af9a78502beb927f808",
        directory="val_256",
        side=128,
    ),
    "textures/test": _build_image_source(
        "https://www.robots.ox.ac.uk/~vgg/data/dtd/download/dtd-r1.0.1.tar.gz",
        "fff73e5086ae6bdbea199a49dfb8a4c1",
        directory="dtd/images",
        side=64,
    ),
    "isun/test": _build_image_source(
        "https://www.dropbox.com/s/ssz7qxfqae0cca5/iSUN.tar.gz?dl=1",
        "be77b0f2c26fda898afac5f99645ee70",
        directory="iSUN/iSUN_patches",
    ),
    "odin_tinyimagenet_crop/test": _build_image_source(
        "https://www.dropbox.com/s/raw/avgm2u562itwpkl/Imagenet.tar.gz",
        "7c0827e4246c3718a5ee076e999e52e5",
        directory="Imagenet/test",
    ),
    "odin_tinyimagenet_resize/test": _build_image_source(
        "https://www.dropbox.com/s/raw/kp3my3412u5k9rl/Imagenet_resize.tar.gz",
        "0f9ff11d45babf2eff5fe12281d1ac31",
        directory="Imagenet_resize/Imagenet_resize",
    ),
    "odin_lsun_crop/test": _build_image_source(
        "https://www.dropbox.com/s/raw/fhtsw1m3qxlwj6h/LSUN.tar.gz",
        "458a0a0ab8e5f1cb4516d7400568e460",
        directory="LSUN/test",
    ),
    "odin_lsun_resize/test": _build_image_source(
        "https://www.dropbox.com/s/raw/moqh2wh8696c3yl/LSUN_resize.tar.gz",
        "278b7b31c8cb7e804a1465a8ce03a2dc",
        directory="LSUN_resize/LSUN_resize",
    ),
}


def get_default_data_directory() -> Path:
    return Path(os.environ.get("OODLAB_DATA_DIR") or user_cache_path("oodlab")).expanduser()


def prepare_npz(name: str, split: str, data_dir: Path) -> Path:
    """Return `data_dir/name/split.npz`, downloading and converting its archives if it does not exist."""
    key, target = f"{name}/{split}", data_dir / name / f"{split}.npz"
    if target.exists():
        return target
    if key not in SOURCES:
        raise OodlabError(f"There is no {target}, and {key} is not a built-in set. Those are: {', '.join(SOURCES)}.")
    source = SOURCES[key]
    log.info(f"Preparing {key} in {target.parent}")
    try:
        _write_npz(source, target)
    except (OodlabError, OSError, TarError) as cause:
        instructions = "".join(
            f"  save {archive.url} as {target.with_name(archive.filename)}\n" for archive in source.archives
        )
        raise OodlabError(
            f"Cannot get {key}: {cause}.\nTo supply it manually,\n{instructions}  or put the prepared file at {target}"
        ) from cause
    return target


def _write_npz(source: Source, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # One lock per directory, since the splits of a set may share an archive.
    with FileLock(target.with_name(".lock")):
        if target.exists():
            return
        remove_partial_files(target.parent)
        arrays = source.read(*(fetch_archive(archive, target.parent) for archive in source.archives))
        with write_atomically(target) as partial_path:
            np.savez(partial_path, **arrays)
