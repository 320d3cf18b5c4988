"""What selected a setting is never reported as a test, and what a model was fitted to never selects."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from builders import read_scores

QUICK = ("limit=40", "ood.test=[uniform]", "cache.max_gb=0")
REFUSAL = "Cannot test on 'symbols'"


@pytest.fixture(scope="module")
def tuned_run(run_command, demo_run, tmp_path_factory):
    arguments = ("detectors=[odin]", "+tune.grid.odin.temperature=[1,10]", "+tune.grid.odin.epsilon=[0]", *QUICK)
    return run_command("tune", f"run={demo_run}", *arguments, out=tmp_path_factory.mktemp("tuned"))


@pytest.mark.parametrize("source", ["run={run}", "weights={copy}"])
@pytest.mark.parametrize("limit", ["40", "null"])
def test_tuning_set_is_refused_as_test_set(run_failing_command, tuned_run, tmp_path, source, limit):
    copy = shutil.copy(tuned_run / "model/model.safetensors", tmp_path)
    arguments = (source.format(run=tuned_run, copy=copy), "ood.test=[symbols]", f"limit={limit}", "cache.max_gb=0")
    assert REFUSAL in run_failing_command("evaluate", *arguments, out=tmp_path / "test")
    assert not (tmp_path / "test/results.csv").exists()


def test_tuning_set_is_refused_on_resume(run_failing_command, tuned_run, tmp_path):
    assert REFUSAL in run_failing_command("train", f"resume={tuned_run}", "ood.test=[symbols]", out=tmp_path)


def test_validation_job_passes_its_record_to_descendants(run_command, run_failing_command, demo_run, tmp_path):
    weights = demo_run / "model/model.safetensors"
    arguments = (f"weights={weights}", "split=val", "detectors=[odin]", "detectors.odin.temperature=7", *QUICK)
    job = run_command("evaluate", "-m", *arguments, out=tmp_path / "sweep") / "0"
    assert REFUSAL in run_failing_command("evaluate", f"run={job}", "ood.test=[symbols]", out=tmp_path / "refused")
    assert REFUSAL in run_failing_command("train", f"resume={job}", "ood.test=[symbols]", out=tmp_path / "refused")
    tested = run_command("evaluate", f"run={job}", "limit=null", out=tmp_path / "tested")
    assert yaml.safe_load((tested / "config.yaml").read_text())["detectors"]["odin"]["temperature"] == 7
    validation_ids, test_ids = (set(read_scores(run).query("set == 'id'")["id"]) for run in (job, tested))
    assert validation_ids.isdisjoint(test_ids) and not (job / "model").exists()
    assert REFUSAL in run_failing_command("evaluate", f"run={tested}", "ood.test=[symbols]", out=tmp_path / "refused")


def test_tuning_set_of_format_1_run_is_refused(run_failing_command, tmp_path):
    run = shutil.copytree(Path(__file__).parent / "stored/format_1", tmp_path / "run")
    (run / "best.yaml").write_text("detectors: {}\n")
    assert REFUSAL in run_failing_command("evaluate", f"run={run}", "ood.test=[symbols]", out=tmp_path / "test")


def test_training_outliers_are_refused_as_validation_set(run_command, run_failing_command, tmp_path):
    arguments = ("+model.recipe.outliers=symbols", "trainer.max_epochs=1", "detectors=[msp]", *QUICK)
    run = run_command("train", *arguments, out=tmp_path / "run")
    message = run_failing_command("evaluate", f"run={run}", "split=val", out=tmp_path / "validation")
    assert "Cannot use the set 'symbols'" in message
    assert json.loads((run / "manifest.json").read_text())["fitted_to_validation"] == []
