"""The `oodlab` command. It imports heavy libraries only after parsing its arguments."""

import argparse
import sys
from importlib import import_module

from oodlab.cli.error_handling import exit_on_user_error

HYDRA_COMMANDS = {
    "train": "train a classifier, test it and report (with no arguments: the offline demo)",
    "evaluate": "test and report on run=DIR or weights=FILE",
    "tune": "choose detector settings on the validation sets, then test once",
}
PLAIN_COMMANDS = ("predict", "calibrate", "serve", "export", "report", "dashboard")  # modules of oodlab.cli.commands


def main() -> None:
    if len(sys.argv) > 1 and sys.argv[1] in HYDRA_COMMANDS:
        from oodlab.cli.hydra_app import run_hydra_command

        return run_hydra_command(sys.argv.pop(1))
    arguments = vars(_build_parser().parse_args())
    with exit_on_user_error():
        return arguments.pop("command")(**arguments)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "oodlab", description="Tell when an image classifier is wrong, or is shown something it was never trained on."
    )
    add = parser.add_subparsers(required=True, metavar="COMMAND").add_parser
    for name, summary in HYDRA_COMMANDS.items():
        add(name, help=summary)
    for name in PLAIN_COMMANDS:
        module = import_module(f"oodlab.cli.commands.{name}")
        command_parser = add(name, help=module.SUMMARY)
        module.add_arguments(command_parser)
        command_parser.set_defaults(command=module.run_command)
    return parser
