"""`oodlab serve` against `Guard.predict` and a plain FastAPI app, and a soak test: the tables of docs/serving.md."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import uvicorn
from fastapi import FastAPI, Request

import oodlab
from benchmarks.predict import load_guard
from benchmarks.server_clients import count_wrong_replies, create_soak_bodies, fetch_text, post_concurrently
from benchmarks.timing import Row, get_device, measure_job, run_hydra_command, time_jobs
from benchmarks.workloads import CIFAR_PREPROCESSING, DATA_DIRECTORY, build_msp_guard, build_untrained_classifier
from oodlab.cli.process_settings import keep_freed_memory
from oodlab.cli.server.listener import open_listener
from oodlab.models.architectures import Architecture

THROUGHPUT_HEADER = ("Job", "Images/s", "Of `predict`", "p50, ms", "p99, ms")
SOAK_HEADER = ("Requests", "Malformed", "Lost or wrong", "Resident MB")
SERVE_COMMAND = (Path(sys.executable).with_name("oodlab"), "serve", "--port", "0", "--device")
PLAIN_COMMAND = (sys.executable, "-m", "benchmarks.server")
SOAK_ROUND_COUNT, SOAK_ROUND_LENGTH = 5, 2000


@contextmanager
def start_server(command: tuple[object, ...], guard_directory: Path) -> Iterator[int]:
    """Yield the port that the server logs."""
    arguments = [str(part) for part in (*command, get_device(), guard_directory)]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(int(match[1]) for line in process.stderr if (match := re.search(r"127.0.0.1:(\d+)", line)))
        finally:
            process.terminate()


def run_plain_app(device: str, guard_directory: str) -> None:
    """The baseline scores one request at a time, with the same guard and process settings."""
    keep_freed_memory()
    guard, app, listener = oodlab.Guard.load(guard_directory, device=device), FastAPI(), open_listener("127.0.0.1", 0)

    @app.post("/predict")
    async def predict_image(request: Request) -> dict:
        return guard.predict(await request.body())[0]._asdict()

    print(f"127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def run_predict(guard_directory: Path, paths: list[Path]) -> None:
    keep_freed_memory()
    load_guard(guard_directory).predict(paths)


def compare_throughput(guard_directory: Path, paths: list[Path], round_count: int) -> Iterator[Row]:
    """The clients share the machine with the server. Startup is not timed."""
    (baseline,) = time_jobs([partial(run_predict, guard_directory, paths)], round_count, warm_up=True)
    yield "`predict`", f"{len(paths) / baseline.seconds:.1f}", "100%", "", ""
    bodies = [path.read_bytes() for path in paths]
    for title, command in (("`oodlab serve`", SERVE_COMMAND), ("Plain FastAPI app", PLAIN_COMMAND)):
        with start_server(command, guard_directory) as port:
            post_concurrently(port, bodies[:16])
            rounds = [measure_job(partial(post_concurrently, port, bodies)) for _ in range(round_count)]
        replies = [reply for measurement in rounds for reply in measurement.result]
        assert {reply.status for reply in replies} == {200}
        seconds = np.median([measurement.seconds for measurement in rounds])
        latencies = (f"{1000 * value:.0f}" for value in np.percentile([reply.seconds for reply in replies], (50, 99)))
        yield title, f"{len(paths) / seconds:.1f}", f"{baseline.seconds / seconds:.0%}", *latencies


def benchmark_throughput(scratch_directory: Path, round_count: int) -> Iterator[Row]:
    domain, run_directory = DATA_DIRECTORY / "domains" / "steel", scratch_directory / "steel"
    run_hydra_command("train", run_directory, "data=folder", f"data.path='{domain / 'known'}'", "ood.test=[]")
    paths = sorted(domain.glob("test_known/*/*"))
    return compare_throughput(run_directory, paths[:64] if get_device().type == "cpu" else paths * 8, round_count)


def benchmark_soak(scratch_directory: Path, round_count: int) -> Iterator[Row]:
    guard = build_msp_guard(build_untrained_classifier(Architecture("mlp"), CIFAR_PREPROCESSING))
    guard.save(guard_directory := scratch_directory / "guard")
    with start_server(SERVE_COMMAND, guard_directory) as port:
        malformed_count = wrong_count = 0
        for index in range(SOAK_ROUND_COUNT):
            replies = post_concurrently(port, bodies := create_soak_bodies(SOAK_ROUND_LENGTH, seed=index))
            malformed_count += sum(reply.status == 422 for reply in replies)
            wrong_count += count_wrong_replies(guard, bodies, replies)
            memory = re.findall(r"^process_resident_memory_bytes (.*)", fetch_text(port, "/metrics"), re.MULTILINE)
            megabytes = f"{float(memory[0]) / 1e6:.1f}" if memory else ""  # only Linux reports it
            yield f"{(index + 1) * SOAK_ROUND_LENGTH:,}", f"{malformed_count:,}", str(wrong_count), megabytes


if __name__ == "__main__":
    run_plain_app(*sys.argv[1:])
