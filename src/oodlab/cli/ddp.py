"""Launches a job's DDP workers, or joins the processes that torchrun or srun has started.

Lightning's own launcher repeats the command line, which suits neither a multirun nor a call from Python.
"""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import replace
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import cloudpickle
import torch
from hydra.core.utils import env_override
from pytorch_lightning import Trainer

from oodlab import distributed
from oodlab.cli.error_handling import TERMINATED_EXIT_CODE, Terminated
from oodlab.errors import OodlabError
from oodlab.runs.hardware import resolve_hardware
from oodlab.runs.job import Job

WORKER_EXIT_TIMEOUT_SECONDS = 30


class WorkerProcess(NamedTuple):
    """The worker reads its job from `job_path`, and deletes that file once it has loaded it."""

    process: subprocess.Popen[bytes]
    job_path: Path
    log_path: Path


@contextmanager
def join_ddp_job(job: Job) -> Iterator[Job]:
    """Yield the job with rank 0's output directory. With a single device, nothing is launched."""
    hardware = resolve_hardware(job.config.trainer)
    with ExitStack() as stack:
        if hardware.world_size > 1:
            if not (environment := hardware.create_environment()).creates_processes_externally:
                if hardware.node_count > 1:
                    raise OodlabError(
                        "With trainer.num_nodes > 1, start the command on each node with srun or torchrun."
                    )
                stack.enter_context(launch_ddp_workers(job, hardware.world_size, environment.main_port))
            Trainer(**hardware.get_trainer_arguments(), barebones=True).strategy.setup_environment()
            stack.enter_context(distributed.join_process_group())
            job = replace(job, output_directory=distributed.gather_objects(job.output_directory)[0])
            if not distributed.is_rank_zero():
                stack.enter_context(redirect_stdout(stack.enter_context(redirect_stderr(StringIO()))))
        yield job


@contextmanager
def launch_ddp_workers(job: Job, world_size: int, port: int) -> Iterator[None]:
    """Start ranks 1 and above. The calling process becomes rank 0, and the CPU threads are divided among the ranks."""
    thread_count = torch.get_num_threads()
    rank_thread_count = max(1, thread_count // world_size)
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "NODE_RANK": "0"}
    serialized_job, workers = pickle.dumps(sys.path) + cloudpickle.dumps(job), []
    with TemporaryDirectory() as directory, env_override(variables | {"LOCAL_RANK": "0"}), ExitStack() as stack:
        stack.callback(torch.set_num_threads, thread_count)
        torch.set_num_threads(rank_thread_count)
        for rank in range(1, world_size):
            job_path, log_path = Path(directory, f"{rank}.job"), Path(directory, f"{rank}.log")
            job_path.write_bytes(serialized_job)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "oodlab.cli.ddp_worker", job_path],
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context(log_path.open("wb")),
                stderr=subprocess.STDOUT,
                env=os.environ | {"LOCAL_RANK": str(rank), "OMP_NUM_THREADS": str(rank_thread_count)},
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            workers.append(WorkerProcess(process, job_path, log_path))
        try:
            wait_until_started(workers)
            yield
        except RuntimeError as error:
            if _is_raised_by_process_group(error):
                for worker in workers:
                    _raise_if_failed(worker)
            raise


def wait_until_started(workers: list[WorkerProcess]) -> None:
    """torch would wait 30 minutes for a rank that never joins."""
    for worker in workers:
        while worker.job_path.exists():
            if worker.process.poll() is not None:
                raise torch.distributed.DistError("A DDP worker exited before it joined the process group.")
            time.sleep(0.05)


def _is_raised_by_process_group(error: RuntimeError) -> bool:
    """Gloo reports a lost rank as a plain RuntimeError, which only its message identifies."""
    return isinstance(error, torch.distributed.DistError) or "gloo" in str(error)


def _raise_if_failed(worker: WorkerProcess) -> None:
    with suppress(subprocess.TimeoutExpired):
        if (exit_code := worker.process.wait(WORKER_EXIT_TIMEOUT_SECONDS)) == TERMINATED_EXIT_CODE:
            raise Terminated
        if exit_code:
            lines = worker.log_path.read_text(errors="replace").strip().splitlines()
            reason = lines[-1].removeprefix("Error: ") if lines and exit_code > 0 else f"killed by signal {-exit_code}."
            raise OodlabError(f"A DDP worker failed: {reason}")
