"""Guards against Pillow, torchvision's transforms and the same network."""

import sys
from collections.abc import Iterator
from functools import cache, partial
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import transforms
from torchvision.utils import make_grid

from benchmarks.timing import (
    Row,
    format_comparison_row,
    get_device,
    measure_job,
    run_cli,
    run_hydra_command,
    run_subprocess,
    time_jobs,
)
from benchmarks.workloads import DATA_DIRECTORY, build_msp_guard, load_classifier, load_pixels
from oodlab.scoring.guard import Guard

PHOTO_COUNT, LARGE_SIZE, SMALL_SIZE = 16, (4032, 3024), (500, 375)
BASELINE_TRANSFORM = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()])


def write_photo(path: Path, size: tuple[int, int]) -> None:
    """Write a mosaic with sensor noise. At 12 megapixels the JPEG has 3 MB, like a phone's photograph."""
    mosaic = transforms.functional.to_pil_image(make_grid(load_pixels(1200), 40, padding=0)).resize(size)
    sensor_noise = np.random.default_rng(0).integers(-5, 6, (*size[::-1], 1), np.int16)
    Image.fromarray((np.asarray(mosaic) + sensor_noise).clip(0, 255).astype(np.uint8)).save(path, quality=90)


@torch.no_grad()
def run_baseline(paths: list[Path], batch_size: int = 1) -> None:
    for start in range(0, len(paths), batch_size):
        batch = [BASELINE_TRANSFORM(Image.open(path).convert("RGB")) for path in paths[start : start + batch_size]]
        load_classifier("resnet50")(torch.stack(batch)).softmax(1).max(1)


def find_best_batch_size(path: Path) -> int:
    return min(
        (1, 2, 4, 8),
        key=lambda size: min(measure_job(partial(run_baseline, [path] * 8, size)).seconds for _ in range(2)),
    )


def write_guard(guard_directory: Path) -> None:
    build_msp_guard(load_classifier("resnet50")).save(guard_directory)


@cache
def load_guard(guard_directory: Path) -> Guard:
    return Guard.load(guard_directory, device="cpu")


def run_oodlab(guard_directory: Path, paths: list[Path]) -> None:
    load_guard(guard_directory).predict(paths)


def benchmark_default_guard(scratch_directory: Path, round_count: int) -> Iterator[Row]:
    """The guard is trained on the waste domain. The photographs are its test images, then those of other sets."""
    device, domains, run = get_device().type, DATA_DIRECTORY / "domains", scratch_directory / "run"
    run_hydra_command("train", run, "data=folder", f"data.path='{domains / 'waste' / 'known'}'")
    paths = [*sorted(domains.glob("waste/test_*/*/*")), *sorted(DATA_DIRECTORY.glob("photos/*/*/*"))]
    image_count, image_directory = 800 if device == "cpu" else 20_000, scratch_directory / "photos"
    image_directory.mkdir()
    for index, path in zip(range(image_count), cycle(paths), strict=False):
        (image_directory / f"{index}.jpg").symlink_to(path)
    baseline = partial(
        run_subprocess, sys.executable, Path(__file__).with_name("timm_loop.py"), image_directory, device
    )
    oodlab = partial(run_cli, "predict", run, image_directory, "--device", device, "--out", run / "verdicts.csv")
    title = f"`oodlab predict` with the default guard on {image_count:,} photographs, as a whole command"
    yield format_comparison_row(title, *time_jobs([baseline, oodlab]))


def benchmark_predict(scratch_directory: Path, round_count: int) -> Iterator[Row]:
    guard_directory, large_photo, small_photo = (
        scratch_directory / "guard",
        scratch_directory / "large.jpg",
        scratch_directory / "small.jpg",
    )
    time_jobs(
        [
            partial(write_guard, guard_directory),
            partial(write_photo, large_photo, LARGE_SIZE),
            partial(write_photo, small_photo, SMALL_SIZE),
        ]
    )
    size, photos = time_jobs([partial(find_best_batch_size, small_photo)])[0].result, [large_photo] * PHOTO_COUNT
    measurements = time_jobs(
        [partial(run_baseline, photos, size), partial(run_oodlab, guard_directory, photos)], round_count, warm_up=True
    )
    yield format_comparison_row("`predict`, 12-megapixel JPEGs, ResNet-50", *measurements, PHOTO_COUNT)
    measurements = time_jobs(
        [partial(run_baseline, [small_photo]), partial(run_oodlab, guard_directory, [small_photo])],
        10 * round_count,
        warm_up=True,
    )
    yield format_comparison_row("One image in a loaded guard, ResNet-50", *measurements)
    import_job = partial(run_subprocess, sys.executable, "-c", "import torch, torchvision")
    measurements = time_jobs([import_job, partial(run_cli, "predict", guard_directory, small_photo)], round_count)
    yield format_comparison_row("`oodlab predict` on one image, against `import torch, torchvision`", *measurements)
