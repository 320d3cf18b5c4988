from argparse import ArgumentParser
from importlib.util import find_spec
from pathlib import Path

from oodlab.cli.commands.guard_arguments import add_guard_arguments
from oodlab.errors import OodlabError

SUMMARY = "classifier, detector and threshold as one ONNX graph"


def add_arguments(parser: ArgumentParser) -> None:
    add_guard_arguments(parser)
    parser.add_argument("--onnx", type=Path, metavar="FILE", required=True)
    parser.add_argument(
        "--input",
        dest="input_name",
        choices=("pixels", "image"),
        default="pixels",
        help="image: one uint8 image of any size, which the graph resizes; pixels (default): a resized float batch",
    )


def run_command(run: Path, onnx: Path, input_name: str, trust_code: bool) -> None:
    if find_spec("onnxruntime") is None:
        raise OodlabError(
            "export verifies the graph in ONNX Runtime, which is not installed. Run `pip install onnxruntime`, or, "
            "if it has no build for this Python version, run export on Python 3.14. The guard needs no change."
        )
    from oodlab.scoring.export import INPUT_DESCRIPTIONS, export_onnx
    from oodlab.scoring.guard import Guard

    export_onnx(Guard.load(run, trust_code=trust_code, device="cpu"), onnx, input_name)
    print(f"Wrote {onnx}. In ONNX Runtime it gives the guard's scores.")
    print(f"Input '{input_name}': {INPUT_DESCRIPTIONS[input_name]}")
    if input_name == "pixels":
        print("A different resize changes verdicts. With --input image, the graph resizes as the guard does.")
