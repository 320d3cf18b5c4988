from argparse import ArgumentParser
from datetime import datetime
from pathlib import Path

from oodlab.errors import OodlabError

SUMMARY = "one report over several runs, seeds or a sweep"
DEFAULT_METRICS = ["fpr95", "auroc"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directories", nargs="+", type=Path, metavar="DIR")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a new directory under outputs/")
    parser.add_argument("--table", choices=["paper"], help="also write a paper's table as LaTeX, Markdown and CSV")
    parser.add_argument("--metrics", type=_split_names, help=f"of that table; default: {','.join(DEFAULT_METRICS)}")
    for name in ("near", "far"):
        parser.add_argument(
            f"--{name}", type=_split_names, default=[], metavar="SETS", help=f"OOD sets to count as {name}, as in a,b"
        )


def run_command(
    directories: list[Path],
    out: Path | None,
    table: str | None,
    metrics: list[str] | None,
    near: list[str],
    far: list[str],
) -> None:
    if metrics and not table:
        raise OodlabError("--metrics requires --table paper. The summary has every metric.")
    from oodlab.runs.report import run_report

    output_directory = out or Path("outputs", f"report_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}")
    run_report(directories, output_directory, (metrics or DEFAULT_METRICS) if table else [], near, far)


def _split_names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",")))
