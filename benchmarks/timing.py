"""Times jobs in interleaved rounds, each in its own process, so that they share no settings or memory."""

import io
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch

Job = Callable[[], Any]
Row = tuple[str, ...]
DEVICE_VARIABLE = "OODLAB_BENCHMARK_DEVICE"  # passes --device to the jobs' processes

# The fork server has only imported oodlab, so a new process starts quickly and with no other state.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(["benchmarks.inference"])


class Measurement(NamedTuple):
    seconds: float
    megabytes: float
    result: Any


def get_device() -> torch.device:
    return torch.device(os.environ.get(DEVICE_VARIABLE, "cpu"))


def get_trainer_override() -> str:
    return "trainer=gpu" if get_device().type == "cuda" else "trainer=cpu"


def time_jobs(jobs: Sequence[Job], round_count: int = 1, warm_up: bool = False) -> list[Measurement]:
    """Return each job's median time, its peak memory and its last result."""
    with ExitStack() as stack:
        executors = {job: stack.enter_context(ProcessPoolExecutor(1, PROCESS_CONTEXT)) for job in jobs}
        rounds = [
            [executors[job].submit(measure_job, job).result() for job in jobs] for _ in range(warm_up + round_count)
        ]
    return [
        measurements[-1]._replace(seconds=statistics.median(measurement.seconds for measurement in measurements))
        for measurements in zip(*rounds[warm_up:], strict=True)
    ]


def measure_job(job: Job) -> Measurement:
    """Run `job` once in this process, with its standard output discarded."""
    start = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        result = job()
    elapsed = time.perf_counter() - start
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return Measurement(elapsed, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024), result)


def format_comparison_row(
    title: str, baseline: Measurement, oodlab: Measurement, image_count: int | None = None
) -> Row:
    """Report throughput if `image_count` is given, and duration otherwise."""
    cells = [
        _format_rate(image_count / measurement.seconds) if image_count else _format_duration(measurement)
        for measurement in (baseline, oodlab)
    ]
    return title, cells[0], cells[1], f"{baseline.seconds / oodlab.seconds:.2f}", _format_peak_memory(baseline, oodlab)


def format_scaling_row(title: str, small: Measurement, large: Measurement) -> Row:
    ratio = f"{large.seconds / small.seconds:.1f}"
    return title, _format_duration(small), _format_duration(large), ratio, _format_peak_memory(small, large)


def run_cli(*arguments: object) -> None:
    run_subprocess(Path(sys.executable).with_name("oodlab"), *arguments)


def run_hydra_command(command: str, output_directory: Path, *overrides: str) -> None:
    """Run with a cache that starts empty and is shared by the siblings of `output_directory`."""
    directory_override = f"hydra.{'sweep' if '-m' in overrides else 'run'}.dir='{output_directory}'"
    cache_override = f"cache.dir='{output_directory.parent / 'cache'}'"
    run_cli(command, *overrides, get_trainer_override(), cache_override, directory_override)


def run_subprocess(*command: object) -> None:
    process = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{process.args} failed:\n{process.stderr[-2000:]}")


def _format_rate(rate: float) -> str:
    return f"{rate:,.0f} images/s" if rate >= 100 else f"{rate:.3g} images/s"


def _format_duration(measurement: Measurement) -> str:
    seconds = measurement.seconds
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{1000 * seconds:.0f} ms"


def _format_peak_memory(*measurements: Measurement) -> str:
    return ", ".join(f"{measurement.megabytes:.0f}" for measurement in measurements)
