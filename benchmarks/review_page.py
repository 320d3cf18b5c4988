"""Writing a review page of 1,000 and of 10,000 images, and using it in Chromium. The model is small."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.timing import Row, format_scaling_row, run_cli, time_jobs
from benchmarks.workloads import CIFAR_PREPROCESSING, DATA_DIRECTORY, build_msp_guard, build_untrained_classifier
from oodlab.models.architectures import Architecture

IMAGE_COUNTS = (1000, 10_000)


def use_page(page_path: Path, key_count: int) -> None:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(page_path.as_uri(), timeout=0)
        page.keyboard.type("o" * key_count)


def benchmark_review_page(scratch_directory: Path, round_count: int) -> Iterator[Row]:
    photos = sorted((DATA_DIRECTORY / "domains" / "steel").rglob("*.jpg"))
    guard_directory, directories = scratch_directory / "guard", [scratch_directory / str(n) for n in IMAGE_COUNTS]
    build_msp_guard(build_untrained_classifier(Architecture("mlp"), CIFAR_PREPROCESSING)).save(guard_directory)
    for directory, count in zip(directories, IMAGE_COUNTS, strict=True):
        directory.mkdir()
        for index in range(count):
            (directory / f"{index}.jpg").symlink_to(photos[index % len(photos)])
    pages = [directory.with_suffix(".html") for directory in directories]
    jobs = [partial(run_cli, "predict", guard_directory, page.with_suffix(""), "--out", page) for page in pages]
    yield format_scaling_row("`predict --out review.html` on 1,000 files", *time_jobs(jobs))
    jobs = [partial(use_page, page, 100) for page in pages]
    yield format_scaling_row("Opening that page and marking 100 images", *time_jobs(jobs))
