"""The arguments that the commands on a saved guard share."""

from argparse import ArgumentParser
from pathlib import Path


def add_guard_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's directory, or its guard/")
    parser.add_argument("--trust-code", action="store_true", help="import the custom code that it names")


def add_scoring_arguments(parser: ArgumentParser) -> None:
    """Add the remaining keyword arguments of `Guard.load`."""
    parser.add_argument("--device", help="such as cpu or cuda:1; default: the available accelerator")
    parser.add_argument("--batch-size", type=int, metavar="N", help="default: suited to the device")
    parser.add_argument(
        "--precision", choices=("auto", "float32"), default="auto", help="auto may use bfloat16, with equal verdicts"
    )
    parser.add_argument(
        "--value-range", nargs=2, type=parse_number, metavar=("BLACK", "WHITE"), help="default: saved with the model"
    )
    parser.add_argument("--fourth-band", choices=("alpha", "ignore"), help="for a TIFF that does not declare it")


def parse_number(text: str) -> float:
    return int(text) if text.lstrip("-").isdecimal() else float(text)
