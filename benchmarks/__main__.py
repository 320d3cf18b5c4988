"""Times each job against its baseline and prints the tables of docs/speed.md. In the checkout: python -m benchmarks"""

import argparse
import os
import platform
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import (
    cross_fitting,
    detectors,
    drift,
    duplicates,
    end_to_end,
    guard_scaling,
    inference,
    onnx_client,
    open_set,
    predict,
    recalibration,
    review_page,
    scaling,
    server,
    sweeps,
)
from benchmarks.timing import DEVICE_VARIABLE, Row
from benchmarks.workloads import WORKLOADS

Jobs = dict[str, Callable[[Path, int], Iterable[Row]]]  # each takes a scratch directory and the number of rounds

COMPARISON_JOBS: Jobs = {
    **{name: partial(inference.benchmark_scoring, name) for name in WORKLOADS},
    "detectors": detectors.benchmark_all_detectors,
    "training": end_to_end.benchmark_training,
    "predict": predict.benchmark_predict,
    "default_guard": predict.benchmark_default_guard,
    "repeat": end_to_end.benchmark_cached_evaluation,
}
LONG_JOBS: Jobs = {
    "fast_recipe": end_to_end.benchmark_fast_recipe,
    "grid_search": partial(end_to_end.benchmark_odin_search, 16),
    "grid_search_large": partial(end_to_end.benchmark_odin_search, 64),
    "abnormality": end_to_end.benchmark_abnormality_experiment,
}
SCALING_JOBS: Jobs = {
    "scale_fitting": detectors.benchmark_fitting_scale,
    "scale_tune": scaling.benchmark_tune,
    "scale_multirun": scaling.benchmark_multirun_and_report,
    "scale_abnormality": scaling.benchmark_abnormality,
    "scale_predict": scaling.benchmark_predict,
    "scale_guard": guard_scaling.benchmark_guard_commands,
    "scale_review": review_page.benchmark_review_page,
    "duplicates": duplicates.benchmark_duplicates,
}
OPEN_SET_JOBS: Jobs = {
    "open_set": partial(open_set.benchmark_open_set, "dinov2"),
    "open_set_base": partial(open_set.benchmark_open_set, "dinov2_base"),
}
CROSS_FIT_JOBS: Jobs = {
    "cross_fit_command": cross_fitting.benchmark_command,
    "cross_fit_scale": cross_fitting.benchmark_scale,
}
ONNX_JOBS: Jobs = {"onnx": onnx_client.benchmark_agreement}
TABLES: dict[Row, Jobs] = {
    recalibration.HEADER: {"recalibration": recalibration.benchmark_recalibration},
    drift.HEADER: {"drift": drift.benchmark_drift},
    server.THROUGHPUT_HEADER: {"serve": server.benchmark_throughput},
    sweeps.HEADER: {"train_sweep": sweeps.benchmark_training_sweep, "optuna": sweeps.benchmark_optuna},
    server.SOAK_HEADER: {"soak": server.benchmark_soak},
    ("Domain", "Test images", "Same verdict, %", "Same label, %", "Largest p-value difference"): ONNX_JOBS,
    ("Method", "Tasks", "Domain", "ID accepted, %", "OOD accepted, %", "Estimate, %"): OPEN_SET_JOBS,
    ("Job", "Time", "Peak MB"): CROSS_FIT_JOBS,
    ("Job", "Baseline", "oodlab", "Speedup", "Peak MB: baseline, oodlab"): COMPARISON_JOBS | LONG_JOBS,
    ("Job", "Base size", "Ten times", "Time ratio", "Peak MB"): SCALING_JOBS,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    default_jobs = [*COMPARISON_JOBS, *SCALING_JOBS]
    named_jobs = [name for jobs in TABLES.values() for name in jobs if name not in default_jobs]
    parser.add_argument(
        "jobs", nargs="*", help=f"any of {', '.join(default_jobs)}; and, only if named, {', '.join(named_jobs)}"
    )
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds per job; whole commands run once")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    arguments = parser.parse_args()
    os.environ[DEVICE_VARIABLE] = arguments.device
    if unknown_jobs := set(arguments.jobs) - {*default_jobs, *named_jobs}:
        parser.error(f"unknown jobs: {', '.join(unknown_jobs)}")

    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "pytorch-ood"))
    hardware = torch.cuda.get_device_name() if arguments.device == "cuda" else platform.machine()
    default_jobs = [*WORKLOADS, "training", "default_guard"] if arguments.device == "cuda" else default_jobs
    print(f"{hardware}, {torch.get_num_threads()} threads, {packages}")
    for header, jobs in TABLES.items():
        if selected_jobs := [job for name, job in jobs.items() if name in (arguments.jobs or default_jobs)]:
            print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
        for job in selected_jobs:
            with TemporaryDirectory() as scratch_directory:
                for row in job(Path(scratch_directory), arguments.rounds):
                    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
