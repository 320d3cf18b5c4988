"""`detectors=all`, fitting included: its time against pytorch-ood's, and its memory on a large training set."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pytorch_ood import detector as baselines
from pytorch_ood.benchmark import Benchmark
from pytorch_ood.metrics import OODMetrics
from torch import nn
from torch.utils.data import ConcatDataset, TensorDataset

from benchmarks.inference import find_best_batch_size
from benchmarks.timing import Row, format_comparison_row, format_scaling_row, time_jobs
from benchmarks.workloads import CIFAR_PREPROCESSING, DATA_DIRECTORY, load_classifier
from oodlab.data.image_set import ImageSet
from oodlab.data.io.arrays import read_npz
from oodlab.data.preprocessing import Preprocessing
from oodlab.detectors import BUILT_IN, KNN, Detector, FittedDetector, Mahalanobis
from oodlab.evaluation.metrics import compute_detection_metrics
from oodlab.models.architectures import Architecture
from oodlab.models.classifier import Classifier
from oodlab.models.submodules import FeatureExtractor, copy_linear_head
from oodlab.scoring.fit_data import collect_fit_data, fit_detectors
from oodlab.scoring.scorer import Scorer

TRAIN_IMAGE_COUNT, TEST_IMAGE_COUNT = 1000, 200  # as in the full suite, about as many training images as test images
VALIDATION_IMAGE_COUNT = TRAIN_IMAGE_COUNT // 10
OOD_SETS = ("cifar100", "tinyimagenet", "textures", "mnist")


def load_images(name: str, split: str = "test", count: int = TEST_IMAGE_COUNT) -> ImageSet:
    return read_npz(DATA_DIRECTORY / name / f"{split}.npz", count).build_image_set(name, CIFAR_PREPROCESSING)


def build_fitted_scorer(
    model: Classifier, train: ImageSet, validation: ImageSet, **extra_detectors: Detector
) -> Scorer:
    excluded_names = ("abnormality", "pytorch_ood", "kernel_ensemble")
    detectors = {name: detector_class() for name, detector_class in BUILT_IN.items() if name not in excluded_names}
    detectors |= {"mahalanobis_normalised": Mahalanobis(normalised=True), **extra_detectors}
    for detector in detectors.values():
        detector.attach(model)
    fittable_detectors = [detector for detector in detectors.values() if isinstance(detector, FittedDetector)]
    fit_detectors(
        fittable_detectors,
        collect_fit_data([detector.needs for detector in fittable_detectors], model, train, validation),
    )
    return Scorer(model, detectors)


def run_oodlab() -> None:
    """Includes `auto`, which pytorch-ood does not have, with its validation images and synthetic outliers."""
    images = load_images("cifar10", "train", TRAIN_IMAGE_COUNT + VALIDATION_IMAGE_COUNT)
    train, validation = images.take_first(TRAIN_IMAGE_COUNT), images.select_subset(slice(TRAIN_IMAGE_COUNT, None))
    scorer = build_fitted_scorer(load_classifier("densenet"), train, validation)
    id_scores = scorer.score_set(load_images("cifar10")).by_detector
    for name in OOD_SETS:
        for detector, ood_scores in scorer.score_set(load_images(name)).by_detector.items():
            compute_detection_metrics(id_scores[detector], ood_scores)


class CifarBenchmark(Benchmark):
    ood_names = OOD_SETS

    def train_set(self) -> ImageSet:
        return load_images("cifar10", "train", TRAIN_IMAGE_COUNT)

    def test_sets(self, known: bool = True, unknown: bool = True) -> list:
        def build_labeled_dataset(name: str, label: int) -> TensorDataset:
            return TensorDataset(load_images(name).read_pixels().contiguous(), torch.full([TEST_IMAGE_COUNT], label))

        return [
            ConcatDataset([build_labeled_dataset("cifar10", 0), build_labeled_dataset(name, -1)]) for name in OOD_SETS
        ]


def fit_baseline_detectors(batch_size: int) -> list:
    """All are fitted from features that are extracted once."""
    model, train = load_classifier("densenet"), CifarBenchmark().train_set()
    encoder, head = FeatureExtractor(model), copy_linear_head(model)
    feature_map_modules = (nn.Sequential(encoder, nn.Unflatten(1, (-1, 1, 1))), nn.Sequential(nn.Flatten(), head))
    features = torch.cat([encoder(batch) for batch in train.read_pixels().contiguous().split(batch_size)])
    labels = torch.from_numpy(train.labels)
    logit_detectors = [
        detector_class(model)
        for detector_class in (
            baselines.MaxSoftmax,
            baselines.MaxLogit,
            baselines.EnergyBased,
            baselines.Entropy,
            baselines.GEN,
        )
    ]
    feature_detectors = [
        detector_class(encoder) for detector_class in (baselines.Mahalanobis, baselines.RMD, baselines.KNN)
    ]
    feature_detectors += [
        detector_class(encoder, head) for detector_class in (baselines.NNGuide, baselines.fDBD, baselines.NCI)
    ]
    feature_detectors.append(baselines.ViM(encoder, 64, head.weight, head.bias))
    return [
        *logit_detectors,
        *(detector.fit_features(features, labels) for detector in feature_detectors),
        *(
            detector_class(*feature_map_modules).fit_feature_maps(features, labels)
            for detector_class in (baselines.ReAct, baselines.ASH, baselines.SCALE)
        ),
        baselines.ODIN(model),
    ]


@torch.no_grad()
def run_baseline(batch_size: int) -> None:
    CifarBenchmark().evaluate(fit_baseline_detectors(batch_size), {"batch_size": batch_size}, cache=True)


@torch.no_grad()
def run_baseline_with_shared_pass(batch_size: int) -> None:
    """Replaces pytorch-ood's evaluation loop with one forward pass per image, shared by its detectors."""
    detectors, scores = fit_baseline_detectors(batch_size), {}
    for name in ("cifar10", *OOD_SETS):
        batches = load_images(name).read_pixels().contiguous().split(batch_size)
        activations = [load_classifier("densenet").extract_activations(batch) for batch in batches]
        inputs = {key: torch.cat([activation[key] for activation in activations]) for key in ("logits", "features")}
        inputs["feature_maps"] = inputs["features"][..., None, None]
        for detector in detectors:
            key = next((key for key in inputs if hasattr(detector, f"predict_{key}")), None)
            set_scores = (
                getattr(detector, f"predict_{key}")(inputs[key]) if key else torch.cat([*map(detector, batches)])
            )
            if set_scores is not (id_scores := scores.setdefault(detector, set_scores)):
                metrics = OODMetrics()
                metrics.update(
                    torch.cat([id_scores, set_scores]), torch.tensor([0, -1]).repeat_interleave(TEST_IMAGE_COUNT)
                )
                metrics.compute()


def benchmark_all_detectors(scratch_directory: Path, round_count: int) -> Iterator[Row]:
    size = time_jobs([partial(find_best_batch_size, "densenet", "ODIN", 64)])[0].result
    cached, shared_pass, oodlab = time_jobs(
        [partial(run_baseline, size), partial(run_baseline_with_shared_pass, size), run_oodlab]
    )
    yield format_comparison_row(
        "`detectors=all` with fitting, against pytorch-ood's cached `Benchmark`", cached, oodlab
    )
    yield format_comparison_row("The same, against its detectors on a custom shared pass", shared_pass, oodlab)


def fit_on_wide_features(count: int) -> None:
    """The images are 16 × 16 × 3 and the network only a head, so the pixels are the features. KNN keeps them all."""

    def generate_noise(size: int) -> ImageSet:
        def read_images(indices: np.ndarray) -> np.ndarray:
            return np.random.default_rng([size, indices[0]]).integers(
                256, size=(len(indices), 16, 16, 3), dtype=np.uint8
            )

        indices = np.arange(size)
        return ImageSet("noise", read_images, indices, indices, indices, indices % 100)

    network = nn.Sequential(nn.Flatten(), nn.Linear(768, 100))
    model = Classifier(
        network, Preprocessing.from_values(16, 0.5, 0.25), [*map(str, range(100))], Architecture("custom")
    )
    build_fitted_scorer(model, generate_noise(count), generate_noise(500), knn=KNN(bank_size=count)).score_set(
        generate_noise(2048)
    )


def benchmark_fitting_scale(scratch_directory: Path, round_count: int) -> Iterator[Row]:
    measurements = time_jobs([partial(fit_on_wide_features, count) for count in (50_000, 500_000)])
    yield format_scaling_row("Fitting all detectors to 50,000 features of width 768, and scoring 2,048", *measurements)
