import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from builders import write_color_dataset
from filelock import FileLock
from hypothesis import settings

from oodlab.cli.main import main
from oodlab.scoring.shared_pass import SharedPass

ROOT = Path(__file__).parent.parent
SHARED_DATA = ROOT.parent / "shared" / "data"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test reads the user's data or cache, calls a service, or uses more than one thread."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("OODLAB_DATA_DIR", "OODLAB_CACHE_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name.lower())))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the real data sets and weights in ../shared/data")
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "real_data"
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            subprocess.run([sys.executable, SHARED_DATA / "unpack.py", directory], check=True)
    return directory


@pytest.fixture(scope="session")
def onnxruntime():
    return pytest.importorskip("onnxruntime", reason="ONNX Runtime has no build for this Python version")


@pytest.fixture(scope="session")
def run_command():
    """Run a command line in this process, and return its output directory."""

    def run(*arguments, out=None):
        directory_override = [f"hydra.{'sweep' if '-m' in arguments else 'run'}.dir='{out}'"] if out else []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["oodlab", *map(str, arguments), *directory_override])
            main()
        return out

    return run


@pytest.fixture
def run_failing_command(run_command, capsys):
    """Return the message of a command that must fail without a traceback or a results table."""

    def run(*arguments, out=None):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            run_command(*arguments, out=out)
        printed = capsys.readouterr()
        assert exit_info.value.code
        assert "Traceback" not in printed.err and "AUROC" not in printed.out
        return printed.err + str(exit_info.value.code)

    return run


@pytest.fixture(scope="session")
def demo_run(run_command, tmp_path_factory):
    return run_command("train", out=tmp_path_factory.mktemp("demo"))


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    write_color_dataset(root := tmp_path_factory.mktemp("colors"))
    return root


@pytest.fixture
def run_interrupted(run_failing_command, monkeypatch):
    """Run a command line, and raise KeyboardInterrupt during the third epoch of a phase."""

    def run(phase, *arguments, out):
        loss = phase.compute_loss

        def interrupt_loss(self, *batch):
            if self.current_epoch == 2 and self.global_step % 2:
                raise KeyboardInterrupt
            return loss(self, *batch)

        with monkeypatch.context() as patch:
            patch.setattr(phase, "compute_loss", interrupt_loss)
            run_failing_command(*arguments, out=out)

    return run


@pytest.fixture
def network_passes(monkeypatch):
    """The temperatures of each run through a network."""
    calls, run = [], SharedPass._run_network
    monkeypatch.setattr(
        SharedPass, "_run_network", lambda self, x, ts=(): (calls.append(list(ts)), run(self, x, ts))[1]
    )
    return calls
