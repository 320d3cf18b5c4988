import json

import pytest
import torch
from builders import read_results, read_scores

from oodlab.scoring.devices import select_dtype

pytestmark = pytest.mark.skipif(
    select_dtype("bfloat16", torch.device("cpu")) != torch.bfloat16, reason="needs a CPU with bfloat16"
)


def test_bfloat16_preserves_results_and_calibration(run_command, demo_run, tmp_path):
    bfloat16_run = run_command("evaluate", f"run={demo_run}", "precision=bfloat16", out=tmp_path)
    assert not read_scores(bfloat16_run)["msp"].equals(read_scores(demo_run)["msp"])
    assert (read_results(bfloat16_run)["auroc"] - read_results(demo_run)["auroc"]).abs().max() < 0.3
    calibrations = [
        json.loads((run / "guard" / "model.json").read_text())["calibration"] for run in (bfloat16_run, demo_run)
    ]
    assert calibrations[0] == calibrations[1]
