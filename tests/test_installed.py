"""The package as users get it: in another environment, and away from this checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT

OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
QUICK = ("trainer.max_epochs=1", "limit=50", "ood.test=[uniform]")


def run_process(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    return done.stdout


def list_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture
def source(tmp_path):
    """A copy, so that no stale build/ or egg-info can supply what pyproject.toml forgets."""
    copy = tmp_path / "source"
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def build_wheel(source):
    run_process(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", source.parent, ".", cwd=source)
    return next(source.parent.glob("oodlab-*.whl"))


def create_git_url(source):
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "."], [*author, "commit", "--message", "All"]):
        run_process("git", *step, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("packaged", [build_wheel, create_git_url])
def test_installed_package_trains_sweeps_and_predicts(source, image_directory, tmp_path, packaged):
    environment, work = tmp_path / "environment", tmp_path / "work"
    venv.create(environment, symlinks=True)
    work.mkdir()
    python, oodlab = environment / "bin" / "python", environment / "bin" / "oodlab"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    # The dependencies are borrowed. Python ignores the .pth files of a borrowed directory, so the checkout is not.
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("site-packages")))
    run_process(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", packaged(source), cwd=work)
    shutil.rmtree(source)

    assert run_process(python, "-c", "import oodlab.conf as c; print(c.__file__)", cwd=work).startswith(str(packages))
    expected = list_files(ROOT / "src" / "oodlab") | {"conf" / path for path in list_files(ROOT / "conf")}
    assert list_files(packages / "oodlab") == expected
    (installed,) = distributions(name="oodlab", path=[str(packages)])
    assert installed.metadata["Requires-Python"] == ">=3.14"

    run_process(oodlab, "train", *QUICK, cwd=work)
    (run,) = work.glob("outputs/*")
    run_process(oodlab, "train", "-m", *QUICK, "seed=0,1", "hydra.sweep.dir=sweep", cwd=work)
    assert (work / "sweep/0/results.csv").read_bytes() == (run / "results.csv").read_bytes()
    run_process(oodlab, "predict", run, image_directory, "--out", "verdicts.csv", cwd=work)
    assert pd.read_csv(work / "verdicts.csv")["verdict"].isin(["known", "unknown"]).sum() == 150
