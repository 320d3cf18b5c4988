"""The cost and the error rates of duplicate detection, for docs/splits.md.

The cost: python -m benchmarks duplicates
The error rates: python -m benchmarks.duplicates [IMAGE_DIRECTORY ...]
"""

import io
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from benchmarks.timing import Row, format_scaling_row, time_jobs
from benchmarks.workloads import DATA_DIRECTORY
from oodlab.data.duplicates import find_duplicate_ids
from oodlab.data.groups import group_duplicates
from oodlab.data.io.file_sets import read_image_files
from oodlab.data.io.image_files import find_images
from oodlab.data.perceptual_signatures import compute_signatures
from oodlab.data.preprocessing import Preprocessing


def encode_jpeg(image: Image.Image, quality: int) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer)


def scale_image(image: Image.Image, factor: float) -> Image.Image:
    return image.resize((round(image.width * factor), round(image.height * factor)), Image.Resampling.BICUBIC)


TRANSFORMS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG 75": partial(encode_jpeg, quality=75),
    "JPEG 30": partial(encode_jpeg, quality=30),
    "× 2": partial(scale_image, factor=2),
    "× ¾, JPEG 85": lambda image: encode_jpeg(scale_image(image, 0.75), 85),
    "× ½": partial(scale_image, factor=0.5),
    "× ¼": partial(scale_image, factor=0.25),
}


def detect_duplicates(images: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """One signature call per image, as for files. Each image counts as distinct by hash."""
    signatures = np.concatenate([compute_signatures(np.asarray(image)[None]) for image in images])
    return find_duplicate_ids(np.arange(len(images), dtype=np.uint64), signatures)


def load_train_images(name: str) -> np.ndarray:
    return np.load(DATA_DIRECTORY / name / "train.npz")["images"]


def measure_cpu_seconds(job: Callable[[], object]) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def time_detection(image_count: int) -> float:
    """Return the CPU seconds for `image_count` images: half from CIFAR-10, and those upside down."""
    originals = load_train_images("cifar10")[: image_count // 2]
    images = np.concatenate([originals, originals[:, ::-1]])
    assert len(images) == image_count
    return measure_cpu_seconds(partial(detect_duplicates, images))


def time_reading(paths: list[Path], size: int) -> tuple[float, float]:
    """Return the CPU seconds of reading `paths` without duplicate detection, and with it."""
    read = partial(read_image_files, "id", paths, Preprocessing.from_values(size, 0, 1))
    with patch("oodlab.data.io.file_sets.compute_signatures", lambda images: [0]):
        baseline_seconds = measure_cpu_seconds(read)
    return baseline_seconds, measure_cpu_seconds(lambda: group_duplicates(read()))


def write_mosaics(directory: Path, image_size: tuple[int, int], count: int) -> list[Path]:
    """Write JPEG files of quality 90, tiled from CIFAR-10 images."""
    tiles, rng = load_train_images("cifar10"), np.random.default_rng(0)
    columns, rows = (math.ceil(side / 32) for side in image_size)
    paths = [directory / f"{image_size[0]}_{index}.jpg" for index in range(count)]
    for path in paths:
        mosaic = tiles[rng.integers(len(tiles), size=(rows, columns))].swapaxes(1, 2).reshape(rows * 32, -1, 3)
        Image.fromarray(mosaic[: image_size[1], : image_size[0]]).save(path, quality=90)
    return paths


def benchmark_duplicates(directory: Path, round_count: int) -> Iterator[Row]:
    """All times are CPU times. In a "Reading" row, the second time includes duplicate detection."""
    measurements = time_jobs([partial(time_detection, count) for count in (10_000, 100_000)], round_count)
    small, large = (measurement._replace(seconds=measurement.result) for measurement in measurements)
    yield format_scaling_row("Duplicate detection, 10,000 images", small, large)
    for image_size, model_size, count in (((32, 32), 32, 4000), ((224, 224), 224, 600), ((500, 375), 224, 200)):
        paths = write_mosaics(directory, image_size, count)
        before, after = np.median([time_reading(paths, model_size) for _ in range(round_count)], axis=0) / count
        title = "Reading a {} × {} JPEG, and also detecting duplicates".format(*image_size)
        yield title, f"{1e6 * before:.0f} µs", f"{1e6 * after:.0f} µs", f"{after / before:.2f}", ""


def print_error_rates(name: str, images: Sequence[np.ndarray] | np.ndarray) -> None:
    """Print how many of `images` match another, then the recall on copies of the first 200, added to the set."""
    cluster_sizes = np.unique(detect_duplicates(images), return_counts=True)[1]
    cells = [name, f"{len(images):,}", str(cluster_sizes[cluster_sizes > 1].sum()), str(cluster_sizes.max())]
    for transform in TRANSFORMS.values():
        copies = [np.asarray(transform(Image.fromarray(image))) for image in images[:200]]
        duplicate_ids = detect_duplicates([*images, *copies])
        cells.append(f"{100 * (duplicate_ids[len(images) :] == duplicate_ids[: len(copies)]).mean():.1f}")
    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    print(f"| Set | Images | Matched | Largest cluster | {' | '.join(TRANSFORMS)} |\n{'|---' * (4 + len(TRANSFORMS))}|")
    print_error_rates("Digits", np.rint(load_digits().images * 255 / 16).astype(np.uint8))
    for dataset_name in ("mnist", "cifar10"):
        print_error_rates(dataset_name, load_train_images(dataset_name))
    for argument in sys.argv[1:]:
        print_error_rates(argument, [np.asarray(Image.open(path)) for path in find_images(Path(argument))])
