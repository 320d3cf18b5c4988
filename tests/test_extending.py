"""A user's own project, made of the files that docs/extending.md shows, under each launcher."""

import os
import shlex
import shutil
import sys

import pytest
import torch
from builders import find_documented_files, read_results, read_scores
from conftest import ROOT
from joblib.externals.loky import get_reusable_executor

import oodlab as package

QUICK = ("experiment=inspection", "limit=64", "model.size=8", "model.recipe.batch_size=16", "trainer.max_epochs=3")

# Pre-empts its job twice: in the second epoch, with a SIGTERM first as in SLURM, and once the results are written.
PREEMPTED_MODEL = """
import os, pathlib, signal
import my_models
from oodlab.runs import test_stage

def preempt(moment, number):
    if not (mark := pathlib.Path(f"signalled.{moment}")).exists():
        mark.touch()
        os.kill(os.getpid(), number)

def small(width):
    steps = []

    def count_call(network, _):
        if network.training and next(pathlib.Path().glob("outputs/*/0/checkpoints/classifier.ckpt"), None):
            steps.append(1)
            preempt(*(("warning", signal.SIGTERM) if len(steps) < 3 else ("training", signal.SIGUSR2)))

    network = my_models.small(width)
    network.register_forward_pre_hook(count_call)
    test_stage.log_report = lambda *_: preempt("finished", signal.SIGUSR2)
    return network
"""

# Just enough of SLURM to run one job, again and again for as long as it asks to be requeued.
SLURM = {
    "sbatch": """
        cp "$1" submitted.sh
        export SLURM_JOB_ID=7 SLURM_JOB_NAME=oodlab SLURM_NTASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0
        touch queued
        echo RUNNING > state
        (while [ -e queued ]; do rm queued; bash submitted.sh; done; echo COMPLETED > state) > slurm.log 2>&1 &
        echo Submitted batch job 7
    """,
    "srun": 'shift 3; exec "$@"',
    "scontrol": "touch queued",
    "sacct": 'echo "JobID|State|NodeList"; echo "7|$(cat state)|here"',
}


@pytest.fixture(scope="module")
def template(image_directory, tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    for name, content in find_documented_files((ROOT / "docs/extending.md").read_text()).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    (root / "photos").mkdir()
    (root / "photos/parts").symlink_to(image_directory)
    (root / "photos/tools").mkdir()
    shutil.copy(ROOT / "docs/report.png", root / "photos/tools")
    return root


@pytest.fixture
def project(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "project", symlinks=True))
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    return tmp_path / "project"


@pytest.fixture
def expected(project):
    return package.run("train", "hydra.searchpath=[conf]", *QUICK, out=project / "expected")


def test_user_config_groups_work_in_python_and_cli(run_command, project, expected):
    run = run_command("train", "--config-dir", "conf", *QUICK, out=project / "run")
    assert read_scores(run).equals(read_scores(expected)) and ("gap", "tools") in read_results(run).index
    with pytest.raises(package.OodlabError, match="trust"):
        package.Guard.load(run)
    guard = package.Guard.load(run, trust_code=True)
    (verdict,) = guard.predict(pixels := torch.rand(1, 3, 8, 8))
    first, second = guard.classifier(pixels)[0].topk(2).values.tolist()
    assert verdict.score == pytest.approx(first - second, abs=1e-5)


def test_user_fitted_detector_is_fitted_and_saved(run_command, project, expected):
    own = ("+detectors.near._target_=my_fitted.NearestMean", "guard.detector=near", "trust_code=true")
    run = run_command("evaluate", f"run={expected}", *own, out=project / "run")
    assert package.Guard.load(run, trust_code=True).detector.means.shape == (3, 16)


def test_printed_sweep_command_finds_user_configs(run_command, project, expected, capsys):
    arguments = (f"run={expected}", "trust_code=true", "split=val", "detectors=[gap]", "detectors.gap.rank=1,2")
    run_command("evaluate", "--config-dir", "conf", "-m", *arguments, out=project / "sweep")
    _, *command = shlex.split(capsys.readouterr().out.split("Test that choice with:")[1])
    assert ("gap", "tools") in read_results(run_command(*command, out=project / "test")).index


@pytest.mark.parametrize("launcher", ["joblib hydra.launcher.n_jobs=2", "submitit_local"])
def test_launchers_find_user_configs_and_classes(run_command, project, expected, launcher):
    get_reusable_executor().shutdown()  # workers left by another test would be in another directory
    run_command(
        "train", "--config-dir", "conf", "-m", *QUICK, *f"hydra/launcher={launcher}".split(), out=project / "sweep"
    )
    assert read_scores(project / "sweep/0").equals(read_scores(expected))


def test_preempted_slurm_job_resumes(run_command, project, expected, monkeypatch):
    (project / "bin").mkdir()
    for name, script in SLURM.items():
        (project / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
        (project / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{project / 'bin'}{os.pathsep}{os.environ['PATH']}")
    (project / "preempted.py").write_text(PREEMPTED_MODEL)
    (project / "hpc_ckpt_1.ckpt").write_text("another program's, which Lightning would load")

    run_command("train", "--config-dir", "conf", "-m", *QUICK, "model.target=preempted.small", "hydra/launcher=slurm")
    (job,), log = project.glob("outputs/*/0"), (project / "slurm.log").read_text()
    assert len(list(project.glob("signalled.*"))) == 3 and log.count("Requeued job") == 2
    assert "Resuming the classifier after epoch 1" in log and "It has finished already" in log
    assert read_scores(job).equals(read_scores(expected))
    assert "#SBATCH --time=240" in (project / "submitted.sh").read_text()


@pytest.mark.parametrize("content", ["seed: 1", "defaults: [{override /detectors: [msp]}]"])
def test_misplaced_package_header_is_explained(run_failing_command, tmp_path, content):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text(f"# A comment\n# @package _global_\n{content}\n")
    message = run_failing_command("train", "--config-dir", tmp_path, "experiment=mine", out=tmp_path / "run")
    assert "The first line" in message
