"""The leaderboard of docs/detectors.md: python -m benchmarks.leaderboard DIRECTORY [cifar10 cifar100]

Each DenseNet gets one run of `tune`, which chooses the settings of our detectors and of pytorch-ood's on the validation
sets and tests them on `standard`. ODIN and `auto` with an encoder, which are slow, get separate runs on fewer
images. Runs that are in DIRECTORY already are not repeated.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import oodlab
from oodlab.cli.process_settings import keep_freed_memory
from oodlab.data.builtin.sources import get_default_data_directory
from oodlab.data.suite import Suite
from oodlab.detectors import BUILT_IN
from oodlab.evaluation.bootstrap import compute_bootstrap_intervals
from oodlab.evaluation.results import IMAGE_COLUMNS

LAYER_OPTIONS = "inner:[conv1,trans1,trans2,block3],sample_size:10000"
BASELINE_DETECTORS = dict.fromkeys(
    ("MaxSoftmax", "MaxLogit", "EnergyBased", "Entropy", "GEN", "KLMatching", "Mahalanobis", "RMD"), ""
)
BASELINE_DETECTORS |= dict.fromkeys(
    ("GMM", "KNN", "NNGuide", "ReAct", "ASH", "SCALE", "VRA", "LTS", "SHE", "PNML", "fDBD", "NCI"), ""
)
BASELINE_DETECTORS |= {"ViM": "d:64", "DICE": "p:0.7", "Gram": LAYER_OPTIONS, "MultiMahalanobis": LAYER_OPTIONS}
NATIVE_DETECTORS = [name for name in BUILT_IN if name not in ("odin", "abnormality", "pytorch_ood")] + [
    "mahalanobis_normalised"
]
ENCODER, SUBSET_IMAGE_COUNT = "vit_small_patch14_dinov2.lvd142m", 1500


def write_image_subset(output_directory: Path, name: str) -> str:
    output_directory.mkdir(parents=True, exist_ok=True)
    images = np.load(get_default_data_directory() / name / "test.npz")["images"][:SUBSET_IMAGE_COUNT]
    np.savez(path := output_directory / f"{name}.npz", images=images)
    return f"'{path}'"


def build_run_arguments(output_directory: Path, data: str) -> dict[str, list[str]]:
    image_sets = ["cifar100" if data == "cifar10" else "cifar10", "tinyimagenet", "textures", "mnist"]
    subset_overrides = [
        "limit=5000",
        f"ood.test=[{','.join(write_image_subset(output_directory / data, name) for name in image_sets)}]",
    ]
    baselines = [
        f"+detectors.peer_{name}={{_target_:oodlab.detectors.PytorchOod,name:{name}{',' * bool(options)}{options}}}"
        for name, options in BASELINE_DETECTORS.items()
    ]
    return {
        "tuned": ["tune", f"detectors=[{','.join(NATIVE_DETECTORS)}]", *baselines],
        "odin": ["evaluate", "detectors=[odin]", *subset_overrides],
        "encoder": ["evaluate", "detectors=[auto]", f"detectors.auto.encoder={ENCODER}", *subset_overrides],
    }


def load_or_compute_scores(output_directory: Path, data: str, name: str) -> pd.DataFrame:
    if not ((run_directory := output_directory / f"{data}_{name}") / "results.csv").exists():
        command, *overrides = build_run_arguments(output_directory, data)[name]
        weights = get_default_data_directory() / "weights" / f"densenet_{data}.safetensors"
        oodlab.run(command, f"data={data}", f"weights={weights}", *overrides, out=run_directory)
    return pd.read_parquet(run_directory / "scores.parquet")


def summarize_scores(table: pd.DataFrame) -> pd.DataFrame:
    """FPR95 over the near, the far and all image sets, with intervals; and the worst AUROC against MSP on any set."""
    suite = Suite("standard", [], near=["cifar10", "cifar100", "tinyimagenet"], far=["textures", "mnist"])
    rows = compute_bootstrap_intervals(table[~table["set"].isin(["uniform", "gaussian"])], suite).query(
        "metric == 'fpr95'"
    )
    rows["text"] = [f"{row.value:.1f} [{row.low:.1f}, {row.high:.1f}]" for row in rows.itertuples()]
    summary = rows.pivot(index="detector", columns="set", values="text")[["Near", "Far", "Average"]]
    gains = compute_bootstrap_intervals(table, suite).query(
        "metric == 'auroc' and set not in ['Near', 'Far', 'Average']"
    )
    summary["Worst AUROC minus MSP's"] = gains.groupby("detector")["gain"].min().map("{:+.1f}".format)
    return summary.loc[rows[rows["set"] == "Average"].sort_values("value")["detector"]]


def main(output_directory: str, *data_sets: str) -> None:
    keep_freed_memory()
    for data in data_sets or ("cifar10", "cifar100"):
        tuned, odin, encoder = (
            load_or_compute_scores(Path(output_directory), data, name) for name in ("tuned", "odin", "encoder")
        )
        leaderboard, keys = summarize_scores(tuned), ["set", "id"]
        best_baseline = next(name for name in leaderboard.index if name.startswith("peer_"))
        subset = tuned[[*IMAGE_COLUMNS, "auto", best_baseline]].merge(odin[[*keys, "odin"]], on=keys)
        subset = subset.merge(encoder[[*keys, "auto"]], on=keys, suffixes=("", " with an encoder"))
        print(f"\n{data}\n{leaderboard.to_string()}\n\nOn fewer images\n{summarize_scores(subset).to_string()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
