"""Whole commands at a base size and at ten times that size. The models are small, so that overhead is visible."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.predict import write_photo
from benchmarks.timing import Row, format_scaling_row, run_cli, run_hydra_command, time_jobs
from benchmarks.workloads import CIFAR_PREPROCESSING, DATA_DIRECTORY, build_msp_guard, build_untrained_classifier
from oodlab.models.architectures import Architecture


def benchmark_tune(scratch_directory: Path, round_count: int) -> Iterator[Row]:
    data = ("data=folder", f"data.path='{DATA_DIRECTORY / 'mnist' / 'train.npz'}'", "model=mlp", "model.size=28")
    sets = ("ood.test=[uniform]", f"ood.validation='{DATA_DIRECTORY / 'notmnist' / 'test.npz'}'")
    run_hydra_command(
        "train", scratch_directory / "run", *data, *sets, "limit=500", "trainer.max_epochs=1", "detectors=[odin]"
    )
    jobs = [
        partial(
            run_hydra_command,
            "tune",
            scratch_directory / str(count) / "run",
            f"run='{scratch_directory / 'run'}'",
            f"limit={count}",
        )
        for count in (500, 5000)
    ]
    yield format_scaling_row("`tune`, 500 images per set", *time_jobs(jobs))


def benchmark_multirun_and_report(scratch_directory: Path, round_count: int) -> Iterator[Row]:
    run_hydra_command("train", scratch_directory / "run", "detectors=[odin]", "trainer.max_epochs=1")
    sweeps = {count: scratch_directory / str(count) / "sweep" for count in (2, 20)}
    overrides = ("-m", f"run='{scratch_directory / 'run'}'", "split=val")
    jobs = [
        partial(run_hydra_command, "evaluate", sweep, *overrides, f"detectors.odin.temperature=range(1,{count + 1})")
        for count, sweep in sweeps.items()
    ]
    yield format_scaling_row("A multirun of 2 jobs", *time_jobs(jobs))
    jobs = [partial(run_cli, "report", sweep, "--out", sweep.with_name("report")) for sweep in sweeps.values()]
    yield format_scaling_row("`report` on 2 runs", *time_jobs(jobs))


def benchmark_abnormality(scratch_directory: Path, round_count: int) -> Iterator[Row]:
    overrides = ("experiment=abnormality_mnist", "abnormality.least_steps=1")
    jobs = [
        partial(run_hydra_command, "train", scratch_directory / str(count) / "run", *overrides, f"limit={count}")
        for count in (500, 5000)
    ]
    yield format_scaling_row("The abnormality module, 500 images per set", *time_jobs(jobs))


def benchmark_predict(scratch_directory: Path, round_count: int) -> Iterator[Row]:
    write_photo(photo := scratch_directory / "photo.jpg", (64, 48))
    for depth in (16, 160):
        network = Architecture("wide_resnet", {"depth": depth, "widen": 1})
        build_msp_guard(build_untrained_classifier(network, CIFAR_PREPROCESSING)).save(
            scratch_directory / f"depth_{depth}"
        )
    jobs = [partial(run_cli, "predict", scratch_directory / f"depth_{depth}", photo) for depth in (16, 160)]
    yield format_scaling_row("Start-up of `predict`, 16 layers", *time_jobs(jobs))
    for count in (1000, 10_000):
        (scratch_directory / str(count)).mkdir()
        for index in range(count):
            (scratch_directory / str(count) / f"{index}.jpg").symlink_to(photo)
    jobs = [
        partial(run_cli, "predict", scratch_directory / "depth_16", scratch_directory / str(count))
        for count in (1000, 10_000)
    ]
    yield format_scaling_row("`predict` on 1,000 files", *time_jobs(jobs))
