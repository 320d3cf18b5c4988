from argparse import ArgumentParser

from oodlab.errors import OodlabError

SUMMARY = "save a ready dashboard to your W&B project"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("project", metavar="ENTITY/PROJECT")
    parser.add_argument("--detectors", nargs="+", default=["msp", "odin", "abnormality"], metavar="NAME")


def run_command(project: str, detectors: list[str]) -> None:
    entity, _, name = project.partition("/")
    if not (entity and name):
        raise OodlabError(f"Write the project as ENTITY/PROJECT, not '{project}'.")
    from oodlab.report.wandb_panels import save_dashboard

    print(save_dashboard(entity, name, detectors))
