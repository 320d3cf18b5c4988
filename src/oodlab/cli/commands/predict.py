from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from oodlab.cli.commands.guard_arguments import add_guard_arguments, add_scoring_arguments
from oodlab.cli.process_settings import keep_freed_memory

SUMMARY = "a verdict for each image: known, unknown or unreadable"


def add_arguments(parser: ArgumentParser) -> None:
    add_guard_arguments(parser)
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="image files and directories")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="a .csv or .jsonl file, or an .html page for review; default: print a table",
    )
    parser.add_argument("--format", dest="output_format", choices=("table", "csv", "jsonl"))
    parser.add_argument(
        "--neighbors",
        type=int,
        metavar="N",
        help="name each image's N nearest training images; default: 3 on a page, else 0",
    )
    add_scoring_arguments(parser)


def run_command(
    run: Path,
    paths: list[Path],
    out: Path | None,
    output_format: str | None,
    neighbors: int | None,
    **load_options: Any,
) -> None:
    from oodlab.runs.predict import run_predict
    from oodlab.scoring.guard import Guard

    keep_freed_memory()
    run_predict(Guard.load(run, **load_options), paths, out, output_format, neighbors, run.expanduser())
