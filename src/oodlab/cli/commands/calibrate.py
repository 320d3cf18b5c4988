from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from oodlab.cli.commands.guard_arguments import add_guard_arguments, add_scoring_arguments
from oodlab.cli.process_settings import keep_freed_memory

SUMMARY = "a new guard from unlabeled ID images, such as a new camera's, and optional OOD examples"


def add_arguments(parser: ArgumentParser) -> None:
    add_guard_arguments(parser)
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="ID images, directories, or a review CSV")
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="a new directory for the new guard")
    parser.add_argument("--accept", type=float, metavar="P", help="the fraction of ID images; default: the guard's")
    parser.add_argument(
        "--ood", nargs="+", action="extend", type=Path, default=[], metavar="PATH", help="examples to reject"
    )
    parser.add_argument("--threshold-only", action="store_true", help="leave the detector and its scores unchanged")
    add_scoring_arguments(parser)


def run_command(
    run: Path,
    paths: list[Path],
    out: Path,
    accept: float | None,
    ood: list[Path],
    threshold_only: bool,
    **load_options: Any,
) -> None:
    from oodlab.runs.calibrate import run_calibrate
    from oodlab.scoring.guard import Guard

    keep_freed_memory()
    run_calibrate(Guard.load(run, **load_options), paths, ood, out, accept, not threshold_only, run)
