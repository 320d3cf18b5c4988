"""Training and whole commands, each against its baseline."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks import abnormality_baseline, grid_search, training
from benchmarks.timing import Measurement, Row, format_comparison_row, get_device, run_hydra_command, time_jobs
from benchmarks.workloads import DENSENET_WEIGHTS, WORKLOADS
from oodlab.scoring.devices import select_dtype

STEP_COUNTS, IMAGES_PER_EPOCH = {"cpu": 8, "cuda": 320}, 50_000
EVALUATION_LIMIT = 300


def benchmark_training(scratch_directory: Path, round_count: int) -> Iterator[Row]:
    functions = (training.measure_baseline_throughput, training.measure_oodlab_throughput)
    step_count, precision = STEP_COUNTS[get_device().type], _get_training_precision()
    for model in training.BATCH_SIZES:
        measurements = time_jobs([partial(function, model, step_count, precision) for function in functions])
        title = f"Training {WORKLOADS[model].title}, {precision} on both sides"
        yield format_comparison_row(title, *map(_convert_to_epoch_time, measurements), IMAGES_PER_EPOCH)


def benchmark_fast_recipe(scratch_directory: Path, round_count: int) -> Iterator[Row]:
    step_count = STEP_COUNTS[get_device().type]
    baseline_job = partial(training.measure_baseline_throughput, "densenet", step_count, _get_training_precision())
    baseline, oodlab = time_jobs([baseline_job, training.run_fast_recipe])
    seconds, accuracy = oodlab.result
    title = f"`experiment=cifar10_fast` to {accuracy:.1f}%, against one DenseNet epoch of the plain loop"
    yield format_comparison_row(title, _convert_to_epoch_time(baseline), oodlab._replace(seconds=seconds))


def benchmark_cached_evaluation(scratch_directory: Path, round_count: int) -> Iterator[Row]:
    overrides = ("data=cifar10", "model=densenet", f"weights='{DENSENET_WEIGHTS}'", f"limit={EVALUATION_LIMIT}")
    jobs = [
        partial(run_hydra_command, "evaluate", scratch_directory / name, *overrides, f"detectors=[{detectors}]")
        for name, detectors in (("uncached", "msp,odin"), ("cached", "msp,odin,energy"))
    ]
    title = f"`evaluate limit={EVALUATION_LIMIT}` repeated with one more logit detector, against the first run"
    yield format_comparison_row(title, *time_jobs(jobs))


def benchmark_odin_search(set_size: int, scratch_directory: Path, round_count: int) -> Iterator[Row]:
    oodlab_jobs = [partial(grid_search.run_oodlab, set_size, exhaustive) for exhaustive in (True, False)]
    baseline, exhaustive, approximate = time_jobs([partial(grid_search.run_baseline, set_size), *oodlab_jobs])
    matching_count = (abs(exhaustive.result - baseline.result) <= 0.1).sum()
    title = f"ODIN's 210 grid points on {2 * set_size} images"
    yield format_comparison_row(f"{title}, the default search", baseline, approximate)
    yield format_comparison_row(f"{title}, exhaustive ({matching_count} within 0.1 AUROC)", baseline, exhaustive)


def benchmark_abnormality_experiment(scratch_directory: Path, round_count: int) -> Iterator[Row]:
    oodlab_job = partial(run_hydra_command, "train", scratch_directory / "run", "experiment=abnormality_mnist")
    title = "`experiment=abnormality_mnist` from start to report, against a plain loop's training alone"
    yield format_comparison_row(title, *time_jobs([abnormality_baseline.train_plain_loop, oodlab_job]))


def _get_training_precision() -> str:
    """Return what trainer.precision=auto selects."""
    return "bf16-mixed" if select_dtype("bfloat16", get_device()) == torch.bfloat16 else "32-true"


def _convert_to_epoch_time(measurement: Measurement) -> Measurement:
    """`measurement.result` is a throughput in images per second."""
    return measurement._replace(seconds=IMAGES_PER_EPOCH / measurement.result)
