"""Searches, sweeps and ODIN's analysis."""

import copy
import shlex

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from builders import build_classifier, create_pixels, read_results, read_scores, read_wandb_runs
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from oodlab.data.image_set import ImageSet
from oodlab.detectors import GradientStep, Odin
from oodlab.detectors.msp import compute_max_softmax
from oodlab.evaluation.detector_evaluator import DetectorEvaluator
from oodlab.evaluation.odin_analysis import compute_logit_gap_moments
from oodlab.evaluation.tuning import describe_edge_optima, rank_grid_points, search_grid
from oodlab.report.wandb_panels import build_dashboard
from oodlab.scoring.shared_pass import SharedPass

TEMPERATURES, EPSILONS = "1,10,100,1000", "0,0.0014,0.0028"
SWEPT = ["detectors.odin.temperature", "detectors.odin.epsilon"]


def read_best_settings(directory):
    return yaml.safe_load((directory / "best.yaml").read_text())["detectors"]["odin"]


@pytest.fixture
def comparison():
    id_pixels, ood_pixels = create_pixels(40) * 0.7, create_pixels(30, seed=2)
    sets = [
        ImageSet.from_array(name, x.permute(0, 2, 3, 1).numpy()) for name, x in (("id", id_pixels), ("b", ood_pixels))
    ]
    return DetectorEvaluator(build_classifier("mlp"), sets[0], sets[1:])


def test_exhaustive_grid_matches_plain_odin_with_minimal_passes(comparison, network_passes):
    cells = search_grid(Odin(), Odin.grid, comparison.compute_mean_metrics, "fpr95", exhaustive=True)
    assert len(cells) == 210 and not cells["estimated"].any()
    assert sorted(map(len, network_passes)) == [0] * 400 + [10] * 2  # for each of the two sets
    model = comparison.classifier
    for cell in cells.sample(8, random_state=0).itertuples():
        x = torch.cat([comparison.id_images.read_pixels(), comparison.ood_sets[0].read_pixels()]).requires_grad_()
        (gradient,) = torch.autograd.grad((model(x) / cell.temperature).log_softmax(1).amax(1).sum(), x)
        plain = (model(x + cell.epsilon * gradient.sign()).double() / cell.temperature).softmax(1).amax(1)
        assert cell.auroc == pytest.approx(100 * roc_auc_score(np.arange(70) < 40, plain.detach()), abs=0.1)


def test_default_search_marks_estimated_points(comparison, network_passes):
    fast = search_grid(Odin(), Odin.grid, comparison.compute_mean_metrics, "auroc", exhaustive=False)
    assert len(network_passes) < 60 and fast["estimated"].sum() > 150
    exact, measured = (
        search_grid(Odin(), Odin.grid, comparison.compute_mean_metrics, "auroc", exhaustive=True),
        ~fast["estimated"],
    )
    pd.testing.assert_frame_equal(fast[measured], exact[measured])
    assert rank_grid_points(fast[measured], "auroc")["auroc"].iloc[0] == pytest.approx(exact["auroc"].max(), abs=0.5)


def test_optimum_on_grid_edge_is_reported():
    cells = pd.DataFrame({"temperature": [1, 10, 100], "epsilon": [0, 0.1, 0.2]})
    assert describe_edge_optima(cells, {"temperature": 10, "epsilon": 0}) == []
    (note,) = describe_edge_optima(cells, {"temperature": 100, "epsilon": 0.1})
    assert "temperature=100 is on the edge" in note


@given(st.lists(st.floats(-20, 20), min_size=2, max_size=12))
def test_softmax_matches_second_order_expansion(values):
    logits, classes = torch.tensor([values], dtype=torch.float64), len(values)
    u1, u2 = compute_logit_gap_moments(logits)
    for temperature in (100, 1000):
        expansion = classes - (classes - 1) * (u1 - u2 / (2 * temperature)) / temperature
        third_order = ((logits.max() - logits) ** 3).sum() / (6 * temperature**3)
        assert abs(1 / compute_max_softmax(logits, temperature) - expansion) <= third_order + 1e-12


def test_gradient_step_raises_log_softmax_by_gradient_norm():
    model = build_classifier("mlp")
    shared_pass, errors = SharedPass(copy.deepcopy(model)), []
    for epsilon in (1e-2, 1e-3):
        evidence = shared_pass(create_pixels(), [step := GradientStep(10.0, epsilon)])
        rise = (compute_max_softmax(evidence.stepped[step], 10) / compute_max_softmax(evidence.logits, 10)).log()
        errors.append((rise / (epsilon * shared_pass.compute_gradient_norms(create_pixels(), 10.0)) - 1).abs().mean())
    assert errors[1] < min(0.02, errors[0] / 4)


def test_analysis_writes_figures(run_command, demo_run, tmp_path):
    run_command(
        "evaluate", f"run={demo_run}", "analysis=odin", "detectors=[msp,odin]", "ood.test=[letters]", out=tmp_path
    )
    figures = {path.stem for path in (tmp_path / "analysis").glob("*.png")}
    assert figures == {"odin_temperature", "odin_epsilon", "odin_u1_u2", "odin_gradient"}
    cells = pd.read_csv(tmp_path / "analysis" / "odin_cells.csv").set_index(["temperature", "epsilon"])["fpr95"]
    assert [cells[1, 0], cells[1000, 0.0014]] == pytest.approx(
        read_results(tmp_path).xs("letters", level="set")["fpr95"].tolist()
    )


@pytest.fixture(scope="module")
def sweep(run_command, demo_run, tmp_path_factory):
    values = (f"{SWEPT[0]}={TEMPERATURES}", f"{SWEPT[1]}={EPSILONS}")
    arguments = (f"run={demo_run}", "split=val", "detectors=[odin]", "logger=wandb", *values)
    return run_command("evaluate", "-m", *arguments, out=tmp_path_factory.mktemp("sweep"))


@pytest.mark.xdist_group("sweep")
def test_sweep_and_tune_agree(run_command, demo_run, sweep, tmp_path):
    grid = (f"+tune.grid.odin.temperature=[{TEMPERATURES}]", f"+tune.grid.odin.epsilon=[{EPSILONS}]")
    tuned = run_command("tune", f"run={demo_run}", "tune.exhaustive=true", *grid, out=tmp_path / "tuned")
    swept, searched = pd.read_csv(sweep / "sweep.csv"), pd.read_csv(tuned / "tuning_odin.csv")
    np.testing.assert_allclose(
        swept[[*SWEPT, "fpr95", "auroc"]], searched[["temperature", "epsilon", "fpr95", "auroc"]]
    )
    assert read_best_settings(sweep) == read_best_settings(tuned) and (sweep / "heatmap.png").exists()
    assert (
        searched.set_index(["temperature", "epsilon"])["fpr95"][tuple(read_best_settings(tuned).values())]
        == searched["fpr95"].min()
    )
    chosen = [f"detectors.odin.{name}={value}" for name, value in read_best_settings(tuned).items()]
    assert read_scores(run_command("evaluate", f"run={demo_run}", *chosen, out=tmp_path / "a")).equals(
        read_scores(tuned)
    )
    assert read_scores(run_command("evaluate", f"run={tuned}", out=tmp_path / "b")).equals(read_scores(tuned))


@pytest.mark.xdist_group("sweep")
def test_sweep_jobs_log_dashboard_keys(sweep):
    runs, cells = read_wandb_runs(sweep), pd.read_csv(sweep / "sweep.csv").set_index(SWEPT)["fpr95"]
    assert len({run["id"] for run in runs}) == 12 and {run["group"] for run in runs} == {sweep.name}
    for run in runs:
        odin = run["config"]["detectors"]["odin"]
        assert run["last"]["ood/odin/All/fpr95"] == pytest.approx(cells[odin["temperature"], odin["epsilon"]])
    workspace = build_dashboard("team", "project", ["odin"])
    assert "ood/odin/All/fpr95" in workspace._to_model().model_dump_json()
    logged = {key.split(".")[0] for key in runs[0]["last"]}
    panels = [panel for section in workspace.sections for panel in section.panels]
    shown = {key for panel in panels for key in getattr(panel, "media_keys", [])}
    shown |= {metric.name for panel in panels for metric in getattr(panel, "metrics", [])}
    assert len(shown) == 9 and shown | {"results"} <= logged


@pytest.mark.parametrize("launcher", ["basic", "joblib", "submitit_local"])
def test_failed_job_is_reported_and_others_are_summarized(run_command, demo_run, tmp_path, capsys, launcher):
    arguments = (f"run={demo_run}", "split=val", "limit=50", f"{SWEPT[0]}=0,10", f"hydra/launcher={launcher}")
    with pytest.raises(SystemExit, match="1 of the sweep's jobs failed"):
        run_command("evaluate", "-m", *arguments, out=tmp_path / "sweep")
    printed = capsys.readouterr()
    assert "Failed: job 0" in printed.err and read_best_settings(tmp_path / "sweep") == {"temperature": 10}
    _, *command = shlex.split(printed.out.split("Test that choice with:")[1])
    tested = yaml.safe_load((run_command(*command, out=tmp_path / "test") / "config.yaml").read_text())
    assert (tested["split"], tested["detectors"]["odin"]["temperature"]) == ("test", 10)


def test_test_split_sweep_names_no_best_job(run_command, run_failing_command, demo_run, tmp_path):
    arguments = ("evaluate", "-m", f"run={demo_run}", "limit=50", "ood.test=[uniform]", f"{SWEPT[0]}=1,10")
    run_command(*arguments, out=tmp_path)
    assert len(pd.read_csv(tmp_path / "sweep.csv")) == 2 and not (tmp_path / "best.yaml").exists()
    assert "earlier results" in run_failing_command(*arguments, out=tmp_path)


@pytest.mark.parametrize("command", [["tune"], ["evaluate", "split=val"]])
def test_validation_overlap_with_test_set_is_rejected(run_failing_command, demo_run, tmp_path, command):
    images = np.random.default_rng(0).integers(256, size=(9, 8, 8), dtype=np.uint8)
    np.savez(tmp_path / "one.npz", images=images[:5])
    np.savez(tmp_path / "other.npz", images=images[4:])
    sets = (f"ood.test=['{tmp_path}/one.npz']", f"ood.validation='{tmp_path}/other.npz'")
    assert "1 of its images are also in the test set 'one'" in run_failing_command(
        *command, f"run={demo_run}", *sets, out=tmp_path / "run"
    )


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("detectors=[msp]", "nothing to tune"),
        ("ood.validation=null", "no validation set"),
        ("+tune.grid.odin.color=[1]", "no setting 'color'"),
        ("+tune.grid.odin.temperature=[0]", "temperature must be"),
        ("+tune.grid.odin.temperature=5", "must be a list"),
        ("metric=luck", "Invalid metric='luck'"),
    ],
)
def test_invalid_search_is_rejected(run_failing_command, demo_run, tmp_path, argument, message):
    assert message in run_failing_command("tune", f"run={demo_run}", argument, out=tmp_path)
