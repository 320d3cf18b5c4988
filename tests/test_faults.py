"""Kills, signals, full disks and failing services."""

import fcntl
import json
import os
import random
import shlex
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path, PurePosixPath

import pandas as pd
import pytest
import torch
import wandb
import yaml
from builders import read_scores
from fault_injection import deny_writes, limit_file_size, run_in_subprocess, send_signal_at_step
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from oodlab import Guard, OodlabError
from oodlab.cli.error_handling import format_command, format_path_override
from oodlab.files import create_new_file
from oodlab.runs.run_directory import lock_output_directory
from oodlab.scoring.saved_model import load_model
from oodlab.training.classifier import ClassifierModule

QUICK = (
    "train",
    "trainer.max_epochs=4",
    "limit=64",
    "model.recipe.batch_size=16",
    "ood.test=[uniform]",
    "detectors=[msp]",
)
EPOCH, STEPS = 4, 16
# One file of each kind, in the order that a run writes them.
WRITTEN = [
    "config.yaml",
    "checkpoints/classifier.ckpt",
    "model/model.safetensors",
    "model/model.json",
    "scores.parquet",
    "guard/model.safetensors",
    "guard/model.json",
    "manifest.json",
    "report.html",
    "results.csv",
]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def kill_at_step(step):
    return partial(send_signal_at_step, signal.SIGKILL, step)


def assert_same_results(run, expected):
    for name in ("model/model.safetensors", "guard/model.json", "results.csv"):
        assert (run / name).read_bytes() == (expected / name).read_bytes()
    assert read_scores(run).equals(read_scores(expected))


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference_run")
    result = run_in_subprocess([*QUICK, f"hydra.run.dir={directory}"])
    assert (result.code, result.steps) == (0, STEPS), result.printed
    return directory


def test_sigkill_loses_at_most_one_epoch(reference_run, tmp_path):
    rng, saved, command = random.Random(0), 0, [*QUICK, f"hydra.run.dir={tmp_path}"]
    while saved + (step := rng.randint(1, 2 * EPOCH)) <= STEPS:
        assert run_in_subprocess(command, kill_at_step(step)).code == -signal.SIGKILL
        saved += (step - 1) // EPOCH * EPOCH
        command = ["train", f"resume={tmp_path}", f"hydra.run.dir={tmp_path}/unused"]
    assert saved and run_in_subprocess(command).steps == STEPS - saved
    assert_same_results(tmp_path, reference_run)


def test_sigkill_in_abnormality_phases_preserves_results(tmp_path):
    command = [*QUICK[:-1], "detectors=[abnormality]", f"abnormality.least_steps={EPOCH}", "abnormality.held_out=1"]
    total = run_in_subprocess([*command, f"hydra.run.dir={tmp_path}/reference_run"]).steps
    command.append(f"hydra.run.dir={tmp_path}/cut")
    rng, taken, phases = random.Random(0), 0, []
    for _ in range(3):
        result = run_in_subprocess(command, kill_at_step(rng.randint(6, 9)))
        assert result.code == -signal.SIGKILL
        taken += result.steps
        phases.append(len(list((tmp_path / "cut").glob("checkpoints/*.ckpt"))))
    assert set(phases) == {1, 2}
    assert taken + run_in_subprocess(command).steps <= total + 3 * EPOCH
    assert_same_results(tmp_path / "cut", tmp_path / "reference_run")


@pytest.mark.parametrize("kill", [True, False], ids=["killed", "disk full"])
def test_truncated_write_is_never_visible(reference_run, tmp_path, kill):
    rng, command = random.Random(kill), [*QUICK, f"hydra.run.dir={tmp_path}"]
    for name in WRITTEN:
        target, size = tmp_path / name, rng.randrange((reference_run / name).stat().st_size * 9 // 10)
        target.unlink(missing_ok=True)
        result = run_in_subprocess(command, partial(limit_file_size, target.parent, target.suffix, size, kill))
        if kill:
            assert result.code == -signal.SIGXFSZ, name
        else:
            assert result.code == 1 and f"Error: Cannot write {target}: " in result.printed, result.printed
        assert not target.exists() and not (tmp_path / "results.csv").exists()
        if target.stem == "model":
            with pytest.raises(OodlabError):
                load_model(target.parent)
    assert run_in_subprocess(command).steps == 0
    assert_same_results(tmp_path, reference_run)
    assert not list(tmp_path.rglob(".partial*"))


def test_killed_sweep_resumes(run_failing_command, reference_run, tmp_path):
    command = ["train", "-m", *QUICK[1:], "seed=1,0,2", f"hydra.sweep.dir={tmp_path}"]
    step = random.Random(0).randint(STEPS + EPOCH + 1, 2 * STEPS)
    assert run_in_subprocess(command, kill_at_step(step)).code == -signal.SIGKILL
    before = read_files(tmp_path / "0")
    assert "unfinished sweep" in run_failing_command(*command, "metric=auroc")
    assert "holds a sweep" in run_failing_command("train", f"resume={tmp_path}", out=tmp_path / "unused")

    interrupted = run_in_subprocess(command, partial(send_signal_at_step, signal.SIGINT, 1))
    assert interrupted.code == 130 and "repeat the command with" in interrupted.printed
    assert not (tmp_path / "sweep.csv").exists()

    result = run_in_subprocess(command)
    assert (result.code, result.steps) == (0, 3 * STEPS - (step - 1) // EPOCH * EPOCH)
    assert read_files(tmp_path / "0") == before and (tmp_path / "sweep.csv").exists()
    assert_same_results(tmp_path / "1", reference_run)


def test_sweep_resumes_external_run(run_command, reference_run, tmp_path):
    run_in_subprocess([*QUICK, f"hydra.run.dir={tmp_path}/run"], kill_at_step(EPOCH + 1))
    sweep = run_command("train", "-m", f"resume={tmp_path}/run", out=tmp_path / "sweep")
    assert set(pd.read_csv(sweep / "sweep.csv")["job"]) == {"../run"}
    assert_same_results(tmp_path / "run", reference_run)


def test_sweep_rejects_finished_job_with_other_config(
    run_command, run_failing_command, reference_run, tmp_path, monkeypatch
):
    command = (
        "tune",
        "-m",
        f"run={reference_run}",
        "detectors=[odin]",
        "ood.name=${oc.env:SUITE}",
        "metric=auroc,luck",
    )
    command += ("+tune.grid.odin.temperature=[1,10]", "+tune.grid.odin.epsilon=[0]")
    monkeypatch.setenv("SUITE", "one")
    with pytest.raises(SystemExit, match="1 of the sweep's jobs failed"):
        run_command(*command, out=tmp_path)
    assert "finished already" in run_failing_command(*command, out=tmp_path)
    monkeypatch.setenv("SUITE", "other")
    assert "2 of the sweep's jobs failed" in run_failing_command(*command, out=tmp_path)


@pytest.mark.parametrize(
    ("number", "code", "word"), [(signal.SIGINT, 130, "Interrupted."), (signal.SIGTERM, 143, "Terminated.")]
)
def test_signal_prints_resume_command(reference_run, tmp_path, number, code, word):
    run = tmp_path / "my run"
    result = run_in_subprocess([*QUICK, f"hydra.run.dir='{run}'"], partial(send_signal_at_step, number, EPOCH + 2))
    *_, message, advice = result.printed.splitlines()
    assert (result.code, message) == (code, word)
    arguments = shlex.split(advice.removeprefix("Continue with: oodlab"))
    assert run_in_subprocess([*arguments, f"hydra.run.dir={tmp_path}/unused"]).steps == STEPS - EPOCH
    assert_same_results(run, reference_run)


@pytest.mark.parametrize(
    "arguments",
    [
        "train hydra.run.dir={locked}/new",
        "train hydra.run.dir={locked}",
        "train -m seed=0,1 hydra.sweep.dir={locked}/new",
        "report {run} --out {locked}/new",
        "predict {run} {images} --out {locked}/new.csv",
    ],
)
def test_read_only_directory_gives_one_message(reference_run, image_directory, tmp_path, arguments):
    result = run_in_subprocess(
        arguments.format(locked=tmp_path, run=reference_run, images=image_directory).split(),
        partial(deny_writes, tmp_path),
    )
    message = result.printed.splitlines()[-1]
    assert result.code == 1 and message.startswith("Error: ") and "Traceback" not in result.printed
    assert "Read-only file system" in message and str(tmp_path) in message


def test_read_only_run_can_be_extended(reference_run, tmp_path):
    command = ["train", f"resume={reference_run}", "trainer.max_epochs=5", f"hydra.run.dir={tmp_path}"]
    result = run_in_subprocess(command, partial(deny_writes, reference_run))
    assert (result.code, result.steps) == (0, EPOCH)


def test_existing_results_are_not_overwritten(run_failing_command, reference_run, tmp_path):
    run = shutil.copytree(reference_run, tmp_path / "run", ignore=shutil.ignore_patterns("results.csv", "checkpoints"))
    before = read_files(tmp_path)
    assert "earlier results" in run_failing_command(*QUICK, "seed=1", out=run)
    assert "earlier results" in run_failing_command("train", "-m", "seed=1,2", out=run)
    with lock_output_directory(tmp_path / "busy", None):
        assert "Another run is writing" in run_in_subprocess([*QUICK, f"hydra.run.dir={tmp_path}/busy"]).printed
    assert read_files(tmp_path) == before


def test_export_overwrites_no_file(onnxruntime, run_failing_command, reference_run, tmp_path):
    (tmp_path / "mine.onnx").write_text("mine")
    assert "exists already" in run_failing_command("export", reference_run, "--onnx", tmp_path / "mine.onnx")
    assert read_files(tmp_path) == {tmp_path / "mine.onnx": b"mine"}


def test_file_created_during_write_is_kept(tmp_path):
    with pytest.raises(OodlabError, match="exists already"), create_new_file(tmp_path / "out.csv") as scratch:
        scratch.write_text("mine")
        (tmp_path / "out.csv").write_text("theirs")
    assert read_files(tmp_path) == {tmp_path / "out.csv": b"theirs"}


def test_concurrent_runs_get_separate_directories(reference_run, tmp_path):
    with ThreadPoolExecutor() as pool:
        process_results = list(
            pool.map(partial(run_in_subprocess, inject_fault=partial(os.chdir, tmp_path)), [QUICK] * 2)
        )
    assert [result.code for result in process_results] == [0, 0]
    first, second = (tmp_path / "outputs").iterdir()
    assert_same_results(first, second)


def test_newer_format_is_rejected(run_failing_command, reference_run, tmp_path):
    run = shutil.copytree(reference_run, tmp_path / "run")
    checkpoint, config, guard = run / "checkpoints/classifier.ckpt", run / "config.yaml", run / "guard/model.json"
    torch.save(torch.load(checkpoint) | {"oodlab_format": 99}, checkpoint)
    assert "classifier.ckpt has format 99" in run_failing_command("train", f"resume={run}", out=tmp_path / "a")
    assert f"{checkpoint} has format 99" in run_failing_command("evaluate", f"weights={checkpoint}", out=tmp_path / "b")
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"oodlab_format": 99}))
    assert f"{run} has format 99" in run_failing_command("evaluate", f"run={run}", out=tmp_path / "c")
    guard.write_text(json.dumps(json.loads(guard.read_text()) | {"format": 99}))
    with pytest.raises(OodlabError, match="guard has format 99"):
        Guard.load(run)


class FailingWandb:
    """A W&B run whose service dies at the first call that `fatal` picks."""

    def __init__(self, fatal):
        self.fatal, self.dead = fatal, False

    def call(self, name, content=()):
        self.dead = self.dead or self.fatal(name, content)
        if self.dead:
            raise wandb.errors.CommError("timed out") if name == "init" else BrokenPipeError("the service is gone")
        return self

    def define_metric(self, *_, **__):
        self.call("define_metric")

    def log(self, content):
        self.call("log", content)

    def finish(self, exit_code):
        self.call("finish")


@pytest.mark.parametrize("moment", ["init", "define_metric", "classifier/loss", "results", "finish"])
def test_run_survives_wandb_failure(run_command, tmp_path, monkeypatch, capsys, moment):
    service = FailingWandb(lambda name, content: moment in (name, *content))
    monkeypatch.setattr(wandb, "init", lambda **_: service.call("init"))
    run_command(*QUICK, "logger=wandb", out=tmp_path)
    assert service.dead and "Continuing without W&B" in capsys.readouterr().err
    assert (tmp_path / "results.csv").exists()
    assert pd.read_csv(next(tmp_path.glob("logs/*/metrics.csv")))["classifier/loss"].count() == 4


@pytest.mark.parametrize("setting", ["+logger.color=red", "logger.project=a/b"])
def test_invalid_wandb_config_fails_before_training(run_failing_command, tmp_path, setting):
    assert "W&B did not start" in run_failing_command(*QUICK, "logger=wandb", setting, out=tmp_path)
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize("change", ["rename class", "remove image"])
def test_resume_is_rejected_after_the_data_changed(
    run_interrupted, run_failing_command, image_directory, tmp_path, change
):
    images = shutil.copytree(image_directory, tmp_path / "images")
    data = ("data=folder", f"data.path={images}", "model=mlp", "model.size=8", "model.recipe.batch_size=20")
    run_interrupted(
        ClassifierModule, "train", *data, "detectors=[msp]", "guard.accept=null", out=(run := tmp_path / "run")
    )
    before, class_directory = read_files(run), next(images.iterdir())
    if change == "rename class":
        class_directory.rename(images / "zebra")
    else:
        for path in sorted(class_directory.iterdir())[:5]:
            path.unlink()
    assert "classes or training images have changed" in run_failing_command(
        "train", f"resume={run}", out=tmp_path / "x"
    )
    assert read_files(run) == before


@pytest.mark.parametrize("path", ["/runs/a", "/my runs/it's", "/runs/${x},y", r"C:\Users\me\new run"])
def test_printed_override_parses_to_the_same_path(path):
    override = format_path_override("resume", PurePosixPath(path))
    (parsed,) = OverridesParser.create().parse_overrides(shlex.split(format_command([override], is_windows=False)))
    assert OmegaConf.create({"resume": parsed.value()}).resume == path
    assert format_command(["oodlab", override], is_windows=True) in (f"oodlab {override}", f'oodlab "{override}"')
    assert " " not in path or format_command([override], is_windows=True).startswith('"')


def test_lock_file_is_deleted_only_after_its_release(tmp_path, monkeypatch):
    unlink, is_free = Path.unlink, []

    def unlink_if_free(path, **options):
        with path.open() as file:
            is_free.append(fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB) is None)
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", unlink_if_free)
    with lock_output_directory(tmp_path, None):
        assert (tmp_path / ".lock").exists()
    assert all(is_free) and not list(tmp_path.iterdir())
