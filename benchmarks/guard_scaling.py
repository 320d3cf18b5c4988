"""A guard's commands at a base size and at ten times that size, on a tiny backbone, so that the overhead is visible."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from benchmarks.server import SERVE_COMMAND, start_server
from benchmarks.server_clients import post_concurrently
from benchmarks.timing import Row, format_scaling_row, run_cli, run_hydra_command, time_jobs
from benchmarks.workloads import DATA_DIRECTORY

TRAIN_COUNTS, CALIBRATION_COUNTS, REQUEST_COUNTS = (1000, 10_000), (500, 5000), (300, 3000)


def write_class_directories(directory: Path, split: str, count: int) -> None:
    with np.load(DATA_DIRECTORY / "cifar10" / f"{split}.npz") as file:
        for index, (image, label) in enumerate(zip(file["images"][:count], file["labels"], strict=False)):
            (directory / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(directory / str(label) / f"{index}.png")


def serve_requests(guard_directory: Path, paths: list[Path]) -> None:
    with start_server(SERVE_COMMAND, guard_directory) as port:
        assert {reply.status for reply in post_concurrently(port, [*map(Path.read_bytes, paths)])} == {200}


def benchmark_guard_commands(scratch: Path, round_count: int) -> Iterator[Row]:
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit", img_size=32).state_dict(), weights := scratch / "backbone.safetensors")
    overrides = ("data=folder", "model.name=test_vit", "model.size=32", f"weights='{weights}'")
    jobs = []
    for count in TRAIN_COUNTS:
        write_class_directories(images := scratch / str(count) / "images", "train", count)
        jobs.append(partial(run_hydra_command, "train", images.with_name("run"), *overrides, f"data.path='{images}'"))
    yield format_scaling_row(f"`train` on a directory of {TRAIN_COUNTS[0]:,} images", *time_jobs(jobs))

    guard_directory, jobs = scratch / str(TRAIN_COUNTS[0]) / "run", []
    for count in CALIBRATION_COUNTS:
        write_class_directories(images := scratch / str(count) / "images", "test", count)
        jobs.append(partial(run_cli, "calibrate", guard_directory, images, "--out", images.with_name("guard")))
    yield format_scaling_row(f"`calibrate` on {CALIBRATION_COUNTS[0]:,} images", *time_jobs(jobs))

    paths = sorted(images.glob("*/*.png"))
    jobs = [partial(serve_requests, guard_directory, paths[:count]) for count in REQUEST_COUNTS]
    yield format_scaling_row(f"`serve`, {REQUEST_COUNTS[0]:,} requests from 8 clients", *time_jobs(jobs))
