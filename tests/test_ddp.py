"""Runs shared between real processes, on sets that do not divide evenly among them."""

import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from builders import read_results, read_scores
from safetensors.torch import load_file

from oodlab import Guard, distributed
from oodlab.cli import ddp
from oodlab.training.classifier import ClassifierModule
from oodlab.training.samplers import Epoch, ShuffledBatchSampler

DDP = ("trainer=ddp", "trainer.accelerator=cpu")
# At 64 pixels a chunk is 128 images, so these sets make 1 to 7 chunks, the last of each a short one.
SMALL = ("model.size=64", "model.options.widths=[16,16]", "ood.test=[letters,uniform]", "cache.max_gb=0")


def assert_same_scores(run, other, tolerance):
    run_scores, other_scores = read_scores(run), read_scores(other)
    pd.testing.assert_frame_equal(run_scores, other_scores, rtol=tolerance, atol=tolerance)
    assert not run_scores.duplicated(["set", "id"]).any()


def list_files(run):
    return sorted(str(path.relative_to(run)) for path in run.rglob("*"))


def test_ddp_matches_single_process(run_command, tmp_path, capfd):
    arguments = ("train", *SMALL, "trainer.max_epochs=2", "detectors=[msp,odin,knn,mahalanobis,auto]")
    arguments += ("model.recipe.optimizer=sgd", "model.recipe.lr=0.01")
    one = run_command(*arguments, out=tmp_path / "one")
    capfd.readouterr()
    two = run_command(*arguments, *DDP, out=tmp_path / "two")
    assert capfd.readouterr().out.count("ID accuracy") == 1
    weights = [load_file(run / "model" / "model.safetensors") for run in (one, two)]
    for name in [name for name in weights[0] if name.startswith("network")]:
        np.testing.assert_allclose(weights[1][name], weights[0][name], atol=1e-5)
    assert_same_scores(two, one, 1e-2)
    assert (
        list_files(two) == list_files(one)
        and (distributed.get_rank(), distributed.get_world_size()) == (0, 1)
        and "LOCAL_RANK" not in os.environ
    )


def test_ddp_abnormality_phases_resume_with_batch_norm(run_command, tmp_path, capfd):
    network = ("model=densenet", "model.options.depth=10", "model.options.growth=4", "trainer.precision=32-true")
    settings = ("detectors=[msp,abnormality]", "limit=131", "ood.test=[uniform]", "trainer.max_epochs=1")
    run = run_command("train", *network, *settings, *DDP, out=tmp_path / "run")
    longer = run_command("train", f"resume={run}", "trainer.max_epochs=2", out=tmp_path / "longer")
    assert "Resuming the classifier after epoch 1" in capfd.readouterr().err
    assert_same_scores(longer, run_command("evaluate", f"run={longer}", "cache.max_gb=0", out=tmp_path / "alone"), 1e-5)
    assert Guard.load(longer).detector_name == "msp"


def test_ddp_works_in_multirun(run_command, demo_run, tmp_path):
    arguments = (f"run={demo_run}", "detectors=[knn]", "cache.max_gb=0")
    sweep = run_command("tune", "-m", *arguments, *DDP, "limit=301", out=tmp_path / "sweep")
    alone = run_command("tune", *arguments, "limit=301", out=tmp_path / "alone")
    assert_same_scores(sweep / "0", alone, 1e-6)


def test_externally_launched_ranks_join(demo_run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    command = [sys.executable, "-c", "from oodlab.cli.main import main; main()", "evaluate", f"run={demo_run}", *DDP]
    processes = [
        subprocess.Popen(
            command, cwd=tmp_path, env=os.environ | variables | {"LOCAL_RANK": rank}, stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    printed = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0] and b"AUROC" in printed[0] and not printed[1]
    (run,) = (tmp_path / "outputs").iterdir()
    pd.testing.assert_frame_equal(read_results(run), read_results(demo_run))
    assert json.loads((run / "manifest.json").read_text())["sets"]["id"]["images"] == 359


def test_worker_crash_gives_one_message(run_failing_command, monkeypatch, tmp_path):
    workers, wait_until_started, loss = [], ddp.wait_until_started, ClassifierModule.compute_loss
    monkeypatch.setattr(
        ddp, "wait_until_started", lambda started: (workers.extend(started), wait_until_started(started))
    )

    def kill_worker(self, *batch):
        if self.current_epoch == 1:
            workers[0].process.kill()
        return loss(self, *batch)

    monkeypatch.setattr(ClassifierModule, "compute_loss", kill_worker)
    assert "killed by signal 9" in run_failing_command("train", *DDP, out=tmp_path)
    assert (tmp_path / "checkpoints" / "classifier.ckpt").exists() and distributed.get_world_size() == 1


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_partition_each_batch(size, monkeypatch):
    def get_batches(rank, size):
        monkeypatch.setattr(distributed, "_rank", rank)
        monkeypatch.setattr(distributed, "_world_size", size)
        return [request.indices.tolist() for request in ShuffledBatchSampler(23, 7, lambda: Epoch(0, 0))]

    shares = [get_batches(rank, size) for rank in range(size)]
    joined = [sorted(label for share in step for label in share) for step in zip(*shares, strict=True)]
    assert joined == [sorted(batch) for batch in get_batches(0, 1)]


def test_other_strategies_are_rejected(run_failing_command, tmp_path):
    assert "only ddp" in run_failing_command("train", "+trainer.strategy=fsdp", out=tmp_path)


@pytest.mark.parametrize("ranks", [[0], [1], [0, 1]], ids=str)
def test_sigterm_to_any_rank_ends_the_run(run_failing_command, monkeypatch, tmp_path, ranks):
    process_ids, wait_until_started, compute_loss = [os.getpid()], ddp.wait_until_started, ClassifierModule.compute_loss

    def record_workers(workers):
        process_ids.extend(worker.process.pid for worker in workers)
        wait_until_started(workers)

    def send_sigterm(self, *batch):
        if self.global_step == 9:
            for rank in reversed(ranks):
                os.kill(process_ids[rank], signal.SIGTERM)
        return compute_loss(self, *batch)

    monkeypatch.setattr(ddp, "wait_until_started", record_workers)
    monkeypatch.setattr(ClassifierModule, "compute_loss", send_sigterm)
    message = run_failing_command("train", *DDP, "detectors=[msp]", out=tmp_path)
    assert "Terminated.\nContinue with" in message and message.endswith("143")
    with pytest.raises(ProcessLookupError):
        os.kill(process_ids[1], 0)


def test_ddp_works_in_a_notebook_with_verbose_workers(run_command, demo_run, tmp_path, monkeypatch):
    """The callback writes more than a pipe's buffer to the worker's standard output, as NCCL's log can."""
    monkeypatch.setattr("pytorch_lightning.trainer.connectors.accelerator_connector._IS_INTERACTIVE", True)
    callback = "+callbacks.verbose._target_=user_parts.VerboseWorker"
    run = run_command("evaluate", f"run={demo_run}", *DDP, "trainer.strategy=ddp_notebook", callback, out=tmp_path)
    assert_same_scores(run, demo_run, 1e-5)


def test_slurm_allocation_does_not_change_a_single_process_run(run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("another program's checkpoint")
    arguments = ("train", "detectors=[msp]", "limit=50", "trainer.max_epochs=1")
    expected = run_command(*arguments, out=tmp_path / "plain")
    for name, value in {"NTASKS": "4", "JOB_NAME": "train", "JOB_ID": "7", "PROCID": "0", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert_same_scores(run_command(*arguments, out=tmp_path / "slurm"), expected, 0)
