"""What a training sweep over detector settings costs, and how close Optuna comes to ODIN's exhaustive grid."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import optuna
import pandas as pd
import yaml

from benchmarks.timing import Row, get_device, measure_job, run_hydra_command
from benchmarks.workloads import DENSENET_WEIGHTS

HEADER = ("Measure", "Reference", "Sweep", "Difference")
TEMPERATURE, EPSILON = "detectors.odin.temperature", "detectors.odin.epsilon"
GRID = ("split=val", f"{TEMPERATURE}=1,10,100,1000", f"{EPSILON}=0,0.0014,0.0028")
TRAINING = ("data=mnist", "limit=5000", "trainer.max_epochs=10")
TRIAL_COUNT, REPLAY_COUNT = 30, 100
IMAGE_COUNTS = {"cpu": 125, "cuda": 2000}  # at most, per validation set. The grid takes 230 passes over each image


def benchmark_training_sweep(scratch: Path, round_count: int) -> Iterator[Row]:
    """Each side has its own cache, which starts empty."""
    run = scratch / "separate" / "run"
    training, evaluation, sweep = (
        measure_job(partial(run_hydra_command, *arguments)).seconds
        for arguments in (
            ("train", run, *TRAINING, "split=val"),
            ("evaluate", run.with_name("sweep"), "-m", f"run='{run}'", *GRID),
            ("train", scratch / "joint" / "sweep", "-m", *TRAINING, *GRID),
        )
    )
    separate = f"{training:.1f} + {evaluation:.1f} s"
    yield (
        "12 points, time",
        f"train, evaluate -m: {separate}",
        f"train -m: {sweep:.1f} s",
        f"× {sweep / (training + evaluation):.2f}",
    )


def benchmark_optuna(scratch: Path, round_count: int) -> Iterator[Row]:
    """One search per round, with the round as the sampler's seed. Optuna searches the grid's ranges continuously."""
    image_count = IMAGE_COUNTS[get_device().type]
    common = ("data=cifar10", f"weights='{DENSENET_WEIGHTS}'", "detectors=[odin]", f"limit={image_count}", "split=val")
    common += ("ood.test=[]", "cache.max_gb=8")
    run_hydra_command("tune", scratch / "grid", *common, "tune.exhaustive=true")
    points = pd.read_csv(scratch / "grid" / "tuning_odin.csv")
    grid = points.sort_values("fpr95").iloc[0]
    gaps = pd.Series([replay_search(points, seed) for seed in range(REPLAY_COUNT)]) - grid.fpr95
    yield (
        f"FPR95 on the grid's own points, {REPLAY_COUNT} sampler seeds",
        f"{(points['fpr95'] <= grid.fpr95 + 1).sum()} of 210 points are within 1 point",
        f"{(gaps <= 1).sum()} searches end within 1 point",
        f"median {gaps.median():+.1f}, at most {gaps.max():+.1f} points",
    )
    search_space = (f"{TEMPERATURE}=tag(log,interval(1.0,1000.0))", f"{EPSILON}=interval(0.0,0.004)")
    for seed in range(round_count):
        sweeper = (
            "hydra/sweeper=optuna",
            f"hydra.sweeper.n_trials={TRIAL_COUNT}",
            f"hydra.sweeper.sampler.seed={seed}",
        )
        run_hydra_command("evaluate", directory := scratch / f"optuna_{seed}", "-m", *common, *sweeper, *search_space)
        best = yaml.safe_load((directory / "best.yaml").read_text())["detectors"]["odin"]
        fpr95 = pd.read_csv(directory / "sweep.csv")["fpr95"].min()
        yield (
            f"FPR95 with limit={image_count}, sampler seed {seed}",
            f"210 points: {grid.fpr95:.1f} at T = {grid.temperature:g}, ε = {grid.epsilon:g}",
            f"{TRIAL_COUNT} trials: {fpr95:.1f} at T = {best['temperature']:.3g}, ε = {best['epsilon']:.2g}",
            f"{fpr95 - grid.fpr95:+.1f} points",
        )


def replay_search(points: pd.DataFrame, seed: int) -> float:
    """Return the lowest FPR95 that Optuna's sampler finds among the grid's stored results. No network runs."""
    fpr95 = points.pivot(index="temperature", columns="epsilon", values="fpr95").to_numpy()

    def get_fpr95(trial: optuna.Trial) -> float:
        return fpr95[tuple(trial.suggest_int(str(axis), 0, size - 1) for axis, size in enumerate(fpr95.shape))]

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, multivariate=False, constant_liar=False))
    study.optimize(get_fpr95, TRIAL_COUNT)
    return study.best_value
