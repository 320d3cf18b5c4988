"""Runs commands in a subprocess with an injected fault. Each is forked from a server that has preloaded the imports."""

import errno
import io
import multiprocessing
import os
import resource
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from torch.optim.optimizer import register_optimizer_step_post_hook

from oodlab.cli.main import main

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["oodlab.cli.api", "oodlab.runs.train", "sklearn.datasets", "torch._dynamo", "pyarrow.parquet", "pytest"]
)


class ProcessResult(NamedTuple):
    """`code` is the exit code, or minus the signal that killed the process."""

    code: int
    printed: str
    steps: int


def run_in_subprocess(target, inject_fault=None):
    """`target` is a command's arguments or a function. `inject_fault` is called first, in the new process."""
    receiver, sender = PROCESSES.Pipe(duplex=False)
    steps = PROCESSES.RawValue("i")
    process = PROCESSES.Process(target=_run_child, args=(target, inject_fault, sender, steps))
    process.start()
    sender.close()
    try:
        printed = receiver.recv()
    except EOFError:
        printed = ""
    process.join()
    return ProcessResult(process.exitcode, printed, steps.value)


def _run_child(target, inject_fault, sender, steps):
    register_optimizer_step_post_hook(lambda *_: setattr(steps, "value", steps.value + 1))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has it ignored in background jobs
    if not callable(target):
        sys.argv, target = ["oodlab", *map(str, target)], main
    if inject_fault:
        inject_fault()
    with io.StringIO() as printed, redirect_stdout(printed), redirect_stderr(printed):
        try:
            target()
        except SystemExit as result:
            if isinstance(result.code, str):
                print(result.code)
                sys.exit(1)
            raise
        finally:
            sender.send(printed.getvalue())


def send_signal_at_step(number, step):
    taken = []

    def count_step(*_):
        taken.append(1)
        if len(taken) == step:
            os.kill(os.getpid(), number)

    register_optimizer_step_post_hook(count_step)


def limit_file_size(directory, suffix, size, kill):
    """The first such file cannot grow past `size`. At that size the process is killed, or the write fails."""

    def set_size_limit(path):
        if path.parent == directory and path.suffix == suffix:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if kill else signal.SIG_IGN)
    _register_write_hook(set_size_limit)
    to_parquet = pd.DataFrame.to_parquet  # pyarrow opens its files unseen by Python
    pd.DataFrame.to_parquet = lambda table, path, **options: (set_size_limit(path), to_parquet(table, path, **options))


def deny_writes(directory):
    """Permissions would not stop root."""

    def raise_read_only_error(path):
        if path.is_relative_to(directory):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    _register_write_hook(raise_read_only_error)


def _register_write_hook(on_write):
    def handle_audit_event(event, arguments):
        writes = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if writes and not isinstance(arguments[0], int):
            on_write(Path(os.fsdecode(arguments[0])))

    sys.addaudithook(handle_audit_event)
