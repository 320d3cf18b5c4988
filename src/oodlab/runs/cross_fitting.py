"""A cross-fitted run: one pass through a frozen backbone serves the probe, the detectors, the guard and the test."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import pandas as pd
import torch

from oodlab.data.class_names import format_name_list
from oodlab.data.image_set import ImageSet
from oodlab.data.training_record import Role
from oodlab.detectors import DEFAULT_GUARD_DETECTOR, Detector, Evidence, KernelEnsemble
from oodlab.detectors.msp import compute_max_softmax
from oodlab.errors import OodlabError
from oodlab.evaluation.data_issues import find_data_issues
from oodlab.runs.detector_fitting import FittedDetectors
from oodlab.runs.job import Job
from oodlab.runs.loggers import open_loggers
from oodlab.runs.out_of_fold import OutOfFold
from oodlab.runs.run_directory import write_config, write_model
from oodlab.runs.run_inputs import RunInputs
from oodlab.runs.test_stage import run_test_stage
from oodlab.scoring.fit_data import CPU, collect_fit_data
from oodlab.scoring.neighbor_index import compute_vectors
from oodlab.scoring.precision import use_full_precision
from oodlab.scoring.scorer import Scores
from oodlab.training.cross_fitted_probe import cross_fit_probe
from oodlab.training.linear_probe import prepare_linear_probe

log = logging.getLogger(__name__)


def run_cross_fitted(job: Job, inputs: RunInputs, requested: Mapping[str, Detector]) -> pd.DataFrame:
    """`train` and `evaluate` both fit the head and the detectors, since out-of-fold scores are not stored."""
    config, directory, classifier = job.config, job.output_directory, inputs.classifier
    detectors = _select_detectors(requested, config.guard.detector, len(classifier.classes))
    prepare_linear_probe(classifier, inputs.data.splits.train)
    # With split=val the OOD validation sets are what is tested.
    outliers = inputs.data.load_fitting_outliers() if config.split == "test" else []
    write_config(directory, config)
    with open_loggers(inputs.loggers, directory, job.sweep_name, config.model_dump()) as loggers:
        log.info(f"Cross-fitting to {len(inputs.data.splits.train):,} images, in {directory}")
        out_of_fold = cross_fit_detectors(inputs, detectors.by_name, outliers)
        write_model(directory, classifier, detectors.by_name)
        return run_test_stage(config, inputs, detectors, inputs.trainers.with_loggers(loggers), (), out_of_fold)


def cross_fit_detectors(inputs: RunInputs, detectors: Mapping[str, Detector], outliers: list[ImageSet]) -> OutOfFold:
    """Fit the classifier's head and `detectors`. The data issues need a `KernelEnsemble`, even if none is listed."""
    classifier, images = inputs.classifier, inputs.data.splits.train
    ensembles = {name: detector for name, detector in detectors.items() if isinstance(detector, KernelEnsemble)}
    ensembles = ensembles or {"": KernelEnsemble()}
    for detector in (*detectors.values(), *ensembles.values()):
        detector.attach(classifier)
    needs = [replace(ensemble.needs, sample_size=len(images)) for ensemble in ensembles.values()]
    options = inputs.scoring_options | {"precision": "float32"}  # as the guard scores
    fit_data = collect_fit_data(needs, classifier, images, None, outliers, **options)
    with use_full_precision(CPU):
        fits = {name: ensemble.cross_fit(fit_data) for name, ensemble in ensembles.items()}
        first_fit, features = next(iter(fits.values())), fit_data.sample["features"]
        logits = cross_fit_probe(
            classifier, features, fit_data.sample["labels"], first_fit.folds, ~first_fit.is_excluded
        )
        embeddings = [fit_data.sample[name] for name in next(iter(ensembles.values())).embedding_names]
        issues = find_data_issues(images, first_fit, logits, embeddings)
        evidence = Evidence(torch.empty(0), logits, features)
        by_detector = {
            name: (fits[name].class_scores.amax(1) if name in fits else detector(evidence)).double().numpy()
            for name, detector in detectors.items()
        }
    classifier.record_images(Role.TRAINED, images)
    classifier.record_images(Role.FITTED_OUTLIER, *outliers)
    scores = Scores(logits.argmax(1).numpy(), compute_max_softmax(logits).numpy(), by_detector)
    return OutOfFold(images, scores, fits, issues, compute_vectors(evidence))


def _select_detectors(requested: Mapping[str, Detector], chosen: str | None, class_count: int) -> FittedDetectors:
    """With one class the logits carry no information, so the detectors that read them are omitted."""
    detectors = {name: d for name, d in requested.items() if class_count > 1 or isinstance(d, KernelEnsemble)}
    if not detectors or chosen not in (None, *detectors):
        names = format_name_list([chosen] if chosen else list(requested))
        raise OodlabError(f"{names} requires at least two classes. With one class, use the detector auto.")
    default_name = DEFAULT_GUARD_DETECTOR if DEFAULT_GUARD_DETECTOR in detectors else next(iter(detectors))
    return FittedDetectors(detectors, chosen or default_name)
