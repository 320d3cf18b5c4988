"""MSP and ODIN against pytorch-ood. Both are called from Python on pixels that are on the device, with no cache."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import torch
from pytorch_ood import detector as baselines

from benchmarks.timing import Row, format_comparison_row, get_device, measure_job, time_jobs
from benchmarks.workloads import CIFAR_PREPROCESSING, WORKLOADS, load_classifier, load_pixels
from oodlab.detectors import MaxSoftmax, Odin
from oodlab.scoring.devices import select_dtype
from oodlab.scoring.scorer import Scorer

DETECTORS = {"MSP": (baselines.MaxSoftmax, MaxSoftmax), "ODIN": (baselines.ODIN, Odin)}
# By device type: the baseline's candidate batch sizes for 32 × 32 images, and for 224 × 224.
BATCH_SIZES = {"cpu": ((8, 16, 32, 64), (2, 4, 8, 16)), "cuda": ((128, 256, 512, 1024, 2048), (32, 64, 128, 256))}


@cache
def load_device_pixels(workload: str, image_count: int) -> torch.Tensor:
    return load_pixels(image_count, WORKLOADS[workload].preprocessing).to(get_device())


def run_baseline(workload: str, detector: str, image_count: int, batch_size: int) -> None:
    baseline_detector = DETECTORS[detector][0](load_classifier(workload)).to(get_device())
    with torch.no_grad():  # its ODIN enables gradients itself
        torch.cat([*map(baseline_detector, load_device_pixels(workload, image_count).split(batch_size))]).cpu()


@cache
def find_best_batch_size(workload: str, detector: str, image_count: int) -> int:
    def measure_seconds_per_image(size: int) -> float:
        count = max(size, image_count // 8)
        return (
            min(measure_job(partial(run_baseline, workload, detector, count, size)).seconds for _ in range(2)) / count
        )

    sizes = BATCH_SIZES[get_device().type][WORKLOADS[workload].preprocessing != CIFAR_PREPROCESSING]
    return min(sizes, key=measure_seconds_per_image)


def run_tuned_baseline(workload: str, detector: str, image_count: int) -> None:
    """The warm-up round finds the batch size."""
    run_baseline(workload, detector, image_count, find_best_batch_size(workload, detector, image_count))


@cache
def build_scorer(workload: str, detector: str, precision: str) -> Scorer:
    return Scorer(load_classifier(workload), {detector: DETECTORS[detector][1]()}, get_device(), precision=precision)


def run_oodlab(workload: str, detector: str, image_count: int, precision: str) -> None:
    build_scorer(workload, detector, precision)(load_device_pixels(workload, image_count))


def benchmark_scoring(workload: str, scratch_directory: Path, round_count: int) -> Iterator[Row]:
    if get_device().type == "cuda":
        precisions, count = ["float16"], 8192 if WORKLOADS[workload].preprocessing == CIFAR_PREPROCESSING else 1024
        counts = {"MSP": count, "ODIN": count}
    else:
        precisions = ["float32", *["bfloat16"] * (select_dtype("bfloat16", get_device()) == torch.bfloat16)]
        counts = {"MSP": WORKLOADS[workload].image_count, "ODIN": WORKLOADS[workload].image_count // 2}
    for detector, image_count in counts.items():
        jobs = [partial(run_oodlab, workload, detector, image_count, precision) for precision in precisions]
        baseline, *measurements = time_jobs(
            [partial(run_tuned_baseline, workload, detector, image_count), *jobs], round_count, warm_up=True
        )
        for precision, measurement in zip(precisions, measurements, strict=True):
            yield format_comparison_row(
                f"{detector}, {WORKLOADS[workload].title}, {precision}", baseline, measurement, image_count
            )
