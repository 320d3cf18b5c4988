"""Unknown-class detection on users' kinds of images: the table of docs/own-images.md."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch.nn import functional as F

import oodlab
from benchmarks.timing import Row
from benchmarks.workloads import DATA_DIRECTORY
from oodlab.data.io.file_sets import read_image_files
from oodlab.scoring.cache import Cache
from oodlab.scoring.calibration import Calibration
from oodlab.scoring.shared_pass import SharedPass

RESPLIT_COUNT = 3


class Task(NamedTuple):
    """`files` has the columns path, label and split. The rows of `unknown_classes` are the OOD images."""

    files: pd.DataFrame
    unknown_classes: list[str]

    def select_paths(self, split: str | None) -> list[Path]:
        """Return the ID images of `split`, or the OOD images for None."""
        is_ood = self.files["label"].isin(self.unknown_classes)
        return list(self.files.loc[~is_ood & (self.files["split"] == split) if split else is_ood, "path"])


def list_tasks(domain: Path) -> Iterator[Task]:
    """Yield the domain as given, then tasks that each move a quarter of its known classes to the unknown side."""
    rows = [(path, path.parent.name, path.parts[-3]) for path in sorted(domain.glob("*/*/*.jpg"))]
    files = pd.DataFrame(rows, columns=["path", "label", "split"])
    is_known = files["split"] != "test_unknown"
    files["split"] = np.where(files["split"] == "known", "train", "test")
    yield Task(files, sorted(set(files.loc[~is_known, "label"])))
    classes = sorted(set(files.loc[is_known, "label"]))
    if step := len(classes) // 4:
        yield from (Task(files[is_known], classes[index * step :][:step]) for index in range(RESPLIT_COUNT))


def measure_guard(task: Task, model: str, run_directory: Path) -> tuple[float, float, float]:
    """Return the acceptance rates of ID and OOD test images, and the run's estimate of the latter."""
    task.files.to_csv(table_path := run_directory.with_suffix(".csv"), index=False)
    data = ("data=folder", f"data.path='{table_path}'", f"data.unknown_classes=[{','.join(task.unknown_classes)}]")
    with contextlib.redirect_stdout(None):
        oodlab.run("train", *data, f"model={model}", "ood.test=[]", out=run_directory)
    scores = pd.read_parquet(run_directory / "scores.parquet")
    threshold = json.loads((run_directory / "guard" / "model.json").read_text())["calibration"]["threshold"]
    rates = (scores["auto"] >= threshold).groupby(scores["set"]).mean()
    estimate = json.loads((run_directory / "manifest.json").read_text())["held_out_class_acceptance"]
    return rates["id"], rates["unknown_classes"], estimate


def measure_nearest_neighbor(task: Task, shared_pass: SharedPass) -> tuple[float, float, float]:
    """The baseline: cosine similarity of the class token to the training images, with a leave-one-out threshold."""

    def extract_directions(split: str | None) -> torch.Tensor:
        images = read_image_files("images", task.select_paths(split), shared_pass.classifier.preprocessing)
        return F.normalize(torch.cat([batch.features for batch in shared_pass.iterate_evidence(images, "Baseline")]))

    train, id_test, ood_test = map(extract_directions, ("train", "test", None))
    threshold = Calibration.fit((train @ train.T).fill_diagonal_(-1).amax(1).cpu().numpy(), 0.95).threshold
    id_rate, ood_rate = (float(((each @ train.T).amax(1) >= threshold).float().mean()) for each in (id_test, ood_test))
    return id_rate, ood_rate, np.nan


def benchmark_open_set(model: str, scratch_directory: Path, rounds: int) -> Iterator[Row]:
    """`resplit` is the mean over all tasks of a domain. Each image passes through the backbone once, then is cached."""
    records, shared_pass = [], None
    for domain in sorted(path.parent for path in DATA_DIRECTORY.glob("domains/*/known")):
        for index, task in enumerate(list_tasks(domain)):
            rates = measure_guard(task, model, run_directory := scratch_directory / f"{domain.name}_{index}")
            if shared_pass is None:
                guard = oodlab.Guard.load(run_directory)
                shared_pass = SharedPass(guard.classifier, guard.detector.layers, cache=Cache(max_bytes=2e9))
            records.append((f"model={model}", domain.name, index, *rates))
            records.append(("nearest neighbor", domain.name, index, *measure_nearest_neighbor(task, shared_pass)))
    table = pd.DataFrame(records, columns=["method", "domain", "task", "id", "ood", "estimate"])
    for method, method_rows in table.groupby("method"):
        for protocol, rows in (("given", method_rows[method_rows["task"] == 0]), ("resplit", method_rows)):
            means = rows.groupby("domain")[["id", "ood", "estimate"]].mean()
            for name, values in (*means.iterrows(), ("mean", means.mean())):
                yield (str(method), protocol, str(name), *("" if np.isnan(v) else f"{100 * v:.1f}" for v in values))
