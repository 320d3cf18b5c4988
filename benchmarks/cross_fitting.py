"""The time and memory of a cross-fitted run: the whole command on 400 images, and the fit alone on 50,000."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import Row, run_hydra_command, time_jobs
from benchmarks.workloads import DATA_DIRECTORY, IMAGENET_PREPROCESSING
from oodlab.data.image_set import ImageSet
from oodlab.detectors import FitData, KernelEnsemble
from oodlab.evaluation.data_issues import find_data_issues
from oodlab.models.architectures import Architecture
from oodlab.models.classifier import Classifier
from oodlab.training.cross_fitted_probe import cross_fit_probe

IMAGE_COUNT, CLASS_COUNT = 50_000, 200


def benchmark_command(scratch_directory: Path, rounds: int) -> Iterator[Row]:
    overrides = ("data=folder", f"data.path='{DATA_DIRECTORY / 'domains' / 'cats' / 'known'}'")
    (measurement,) = time_jobs([partial(run_hydra_command, "train", scratch_directory / "run", *overrides)])
    yield "Train on 400 images, with an empty cache", f"{measurement.seconds:.0f} s", f"{measurement.megabytes:.0f}"


def benchmark_scale(scratch_directory: Path, rounds: int) -> Iterator[Row]:
    (measurement,) = time_jobs([_fit_synthetic_embeddings])
    title = f"Detector, probe and data issues for {IMAGE_COUNT:,} synthetic embeddings of {CLASS_COUNT} classes"
    yield title, f"{measurement.seconds:.0f} s", f"{measurement.megabytes:.0f}"


@torch.no_grad()
def _fit_synthetic_embeddings() -> None:
    architecture = Architecture("timm", {"name": "vit_small_patch14_reg4_dinov2", "img_size": 224})
    network = architecture.build_network(CLASS_COUNT, IMAGENET_PREPROCESSING.shape)
    classifier = Classifier(network, IMAGENET_PREPROCESSING, list(map(str, range(CLASS_COUNT))), architecture)
    (detector := KernelEnsemble()).attach(classifier)
    torch.manual_seed(0)
    labels, example = (
        torch.randint(CLASS_COUNT, (IMAGE_COUNT,)),
        classifier.extract_example_activations(detector.layers),
    )
    sample = {"labels": labels}
    for name in detector.embedding_names:
        width = example[name].shape[1]
        sample[name] = torch.randn(IMAGE_COUNT, width).add_(torch.randn(CLASS_COUNT, width)[labels])
    pixels = np.random.default_rng(0).integers(256, size=(IMAGE_COUNT, 8, 8, 1), dtype=np.uint8)
    images = ImageSet.from_array("synthetic", pixels, labels.numpy())
    fit = detector.cross_fit(FitData(classifier, {}, sample, images, lambda *_: iter(())))
    logits = cross_fit_probe(classifier, sample["features"], labels, fit.folds, ~fit.is_excluded)
    find_data_issues(images, fit, logits, [sample[name] for name in detector.embedding_names])
