from argparse import ArgumentParser
from dataclasses import fields
from pathlib import Path
from typing import Any

from oodlab.cli.commands.guard_arguments import add_guard_arguments, add_scoring_arguments
from oodlab.cli.process_settings import keep_freed_memory
from oodlab.cli.server.limits import ServerLimits
from oodlab.cli.server.listener import open_listener
from oodlab.errors import OodlabError

SUMMARY = "an HTTP server that returns verdicts and reports drift"


def add_arguments(parser: ArgumentParser) -> None:
    add_guard_arguments(parser)
    for option, option_type, default, metavar, description in (
        ("--host", str, "127.0.0.1", "HOST", "0.0.0.0 admits other machines, with no authentication"),
        ("--port", int, 8000, "N", "0 selects a free port"),
        ("--max-body-mb", float, ServerLimits.max_body_mb, "MB", "a larger body gets status 413"),
        ("--max-megapixels", float, ServerLimits.max_megapixels, "N", "a larger decoded image gets status 422"),
        ("--max-queue", int, ServerLimits.max_queue, "N", "with this many images waiting, a request gets status 503"),
        ("--upload-timeout", float, ServerLimits.upload_timeout, "SECONDS", "a slower upload gets status 408"),
        ("--false-alarm-rate", float, 0.01, "P", "the probability that ID images ever raise a drift alarm"),
    ):
        parser.add_argument(
            option, type=option_type, default=default, metavar=metavar, help=f"{description}; default: {default}"
        )
    add_scoring_arguments(parser)


def run_command(run: Path, host: str, port: int, false_alarm_rate: float, **options: Any) -> None:
    limits = ServerLimits(**{field.name: options.pop(field.name) for field in fields(ServerLimits)})
    if not 0 < false_alarm_rate < 1:
        raise OodlabError(f"--false-alarm-rate must be between 0 and 1, got {false_alarm_rate}.")
    if not host:  # an unset shell variable, which a socket reads as every interface
        raise OodlabError("--host is empty. Give 127.0.0.1 for this machine only, or 0.0.0.0 for every interface.")
    with open_listener(host, port) as listener:
        from oodlab.cli.server.app import create_app, run_server
        from oodlab.scoring.guard import Guard

        keep_freed_memory()
        run_server(create_app(Guard.load(run, **options), limits, false_alarm_rate), listener)
