"""Agreement between a guard and its ONNX graph, which the client of docs/onnx.md runs: the table of that page."""

import contextlib
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import oodlab
from benchmarks.timing import Row
from benchmarks.workloads import DATA_DIRECTORY

CLIENT_PAGE = Path(__file__).parents[1] / "docs" / "onnx.md"


def run_documented_client(graph_path: Path, paths: Sequence[Path]) -> list[list[str]]:
    """Return [verdict, p-value, label, path] for each of `paths`, from a process that runs the page's script."""
    (script,) = re.findall(r"```python\n(.*?)```", CLIENT_PAGE.read_text(), re.DOTALL)
    command = [sys.executable, "-c", script, graph_path, *paths]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [line.split("\t") for line in output.splitlines()]


def measure_agreement(run_directory: Path, domain: Path, graph_path: Path) -> Row:
    from oodlab.scoring.export import export_onnx

    guard, paths = oodlab.Guard.load(run_directory, device="cpu"), sorted(domain.glob("test_*/*/*.jpg"))
    export_onnx(guard, graph_path, "image")
    pairs = list(zip(guard.predict(paths), run_documented_client(graph_path, paths), strict=True))
    verdict_rate = np.mean([expected.verdict == row[0] for expected, row in pairs])
    label_rate = np.mean([expected.label == row[2] for expected, row in pairs])
    max_difference = max(abs(expected.p_value - float(row[1])) for expected, row in pairs)
    return domain.name, str(len(paths)), f"{100 * verdict_rate:.1f}", f"{100 * label_rate:.1f}", f"{max_difference:.4f}"


def benchmark_agreement(scratch_directory: Path, rounds: int) -> Iterator[Row]:
    for domain in sorted(path.parent for path in DATA_DIRECTORY.glob("domains/*/known")):
        with contextlib.redirect_stdout(None):
            overrides = ("data=folder", f"data.path='{domain / 'known'}'", "ood.test=[]")
            run_directory = oodlab.run("train", *overrides, out=scratch_directory / domain.name)
        yield measure_agreement(run_directory, domain, scratch_directory / f"{domain.name}.onnx")
