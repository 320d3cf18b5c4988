"""`oodlab train`: train the classifier and any abnormality module, fit the detectors, and test."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from oodlab.data.cross_fit_splits import CrossFitSplits
from oodlab.detectors import Abnormality, Detector, FittedDetector
from oodlab.errors import OodlabError
from oodlab.models.memory_format import use_channels_last
from oodlab.runs.config import RunConfig
from oodlab.runs.cross_fitting import run_cross_fitted
from oodlab.runs.detector_fitting import plan_detector_fitting
from oodlab.runs.ineffective_keys import check_abnormality_recipes, check_classifier_recipe
from oodlab.runs.job import Job
from oodlab.runs.loggers import open_loggers
from oodlab.runs.phase_planning import (
    create_abnormality_detector,
    plan_abnormality_phases,
    plan_classifier_phase,
    uses_own_training_step,
)
from oodlab.runs.phase_runner import check_checkpoints_match, copy_checkpoints, run_phase
from oodlab.runs.run_directory import lock_output_directory, read_config, write_config, write_model
from oodlab.runs.run_inputs import RunInputs, instantiate_detectors, load_run_inputs
from oodlab.runs.shared_training import DETECTORS_STAGE, copy_shared_checkpoints, create_evaluation_job
from oodlab.runs.test_stage import run_test_stage
from oodlab.scoring.shared_pass import SharedPass
from oodlab.training.linear_probe import fit_linear_probe, prepare_linear_probe, require_all_classes

log = logging.getLogger(__name__)


def run_train(job: Job) -> pd.DataFrame:
    config, directory, instantiate = job.config, job.output_directory, job.instantiator
    requested = instantiate_detectors(job)
    if DETECTORS_STAGE in job.shared_stages:
        return _test_shared_training(job, requested)
    module_names = [name for name, detector in requested.items() if isinstance(detector, Abnormality)]
    trainable = _select_trainable_part(config, len(module_names))

    with lock_output_directory(directory, config, is_resumed=job.resume == directory):
        inputs = load_run_inputs(job, trains_classifier=bool(trainable))
        _check_training_images(config, inputs, trainable)
        if isinstance(inputs.data.splits, CrossFitSplits):
            return run_cross_fitted(job, inputs, requested)
        classifier, train_images = inputs.classifier, inputs.data.splits.train
        outliers = inputs.data.load_training_outliers(config.model.recipe.outliers) if trainable else None

        is_user_module = uses_own_training_step(classifier, job.resume or directory)
        phases, modules, joint_module = [], {}, None
        for name in module_names:
            stored = None if trainable else inputs.stored_detectors.get(name)
            modules[name], has_decoder = create_abnormality_detector(config.abnormality, classifier, stored)
            if trainable == "all" and config.data.name != "custom" and not is_user_module:
                joint_module = modules[name]
            trains_decoder = not (has_decoder or joint_module)
            check_abnormality_recipes(config, job.overridden_keys, trains_decoder)
            phases = plan_abnormality_phases(config, inputs, instantiate, modules[name], trains_decoder)
        if trainable == "all":
            check_classifier_recipe(config, job.overridden_keys, is_user_module)
            use_channels_last(classifier)
            phases.insert(0, plan_classifier_phase(config, inputs, instantiate, outliers, joint_module, is_user_module))
        inputs, fitter = plan_detector_fitting(config, inputs, requested, modules, can_reuse=not trainable)
        data_digest = hashlib.sha256(repr((classifier.classes, train_images.compute_digest())).encode()).hexdigest()
        for source in (job.resume or directory, *job.shared_stages.values()):
            check_checkpoints_match(source, data_digest)

        write_config(directory, config)
        copy_checkpoints(job.resume or directory, directory)
        copy_shared_checkpoints(job)
        exposure = f" and {len(outliers):,} outliers" if outliers else ""
        log.info(f"Training on {len(train_images):,} images{exposure}, in {directory}")
        with open_loggers(inputs.loggers, directory, job.sweep_name, config.model_dump()) as loggers:
            trainers = replace(
                inputs.trainers, loggers=loggers, checkpoint_entries=classifier.training_record.to_state()
            )
            if trainable == "head":
                accuracy = _fit_head(inputs, fitter.detectors)
                for logger in loggers:
                    logger.log_metrics({"classifier/validation_accuracy": accuracy}, 0)
            for phase in phases:
                run_phase(phase, trainers, data_digest)
            detectors = fitter.fit_pending()
            write_model(directory, classifier, detectors.by_name)
            return run_test_stage(config, inputs, detectors, trainers)


def _test_shared_training(job: Job, requested: Mapping[str, Detector]) -> pd.DataFrame:
    """Write a complete run from the networks and fitted detectors of another job of the sweep."""
    config, directory, evaluation = job.config, job.output_directory, create_evaluation_job(job)
    with lock_output_directory(directory, config):
        inputs, fitter = plan_detector_fitting(evaluation.config, load_run_inputs(evaluation), requested)
        write_config(directory, config)
        copy_shared_checkpoints(job)
        detectors = fitter.fit_pending()
        write_model(directory, inputs.classifier, detectors.by_name)
        with open_loggers(inputs.loggers, directory, job.sweep_name, config.model_dump()) as loggers:
            return run_test_stage(evaluation.config, inputs, detectors, inputs.trainers.with_loggers(loggers))


def _select_trainable_part(config: RunConfig, module_count: int) -> str | None:
    """Return "all", "head", or None if an abnormality module is added to a finished classifier."""
    if module_count > 1:
        raise OodlabError(f"A run trains one abnormality module, but {module_count} are listed.")
    recipe = config.model.recipe
    is_finished = config.run or (config.weights and config.model.trainable == "all")
    trainable = None if module_count and is_finished else config.model.trainable
    # The recipe that a finished classifier inherits from its run only records how it was trained.
    inherited = dict(read_config(Path(config.run)).model.recipe) if config.run and not trainable else {}
    for key, value in (
        recipe.get_loss_options() | {key: value for key, value in recipe if isinstance(value, dict)}
    ).items():
        if trainable == "head":
            raise OodlabError(f"model.recipe.{key} needs model.trainable=all: a new head is a logistic regression.")
        if not trainable and value != inherited.get(key):
            raise OodlabError(
                f"model.recipe.{key} has no effect: with the abnormality module, a finished classifier is not "
                "trained further. Train the classifier first, in a run of its own."
            )
    return trainable


def _check_training_images(config: RunConfig, inputs: RunInputs, trainable: str | None) -> None:
    if not len(images := inputs.data.splits.train):
        raise OodlabError("There are no training images.")
    if trainable == "head":
        prepare_linear_probe(inputs.classifier, images)
    elif trainable and not config.limit:  # end-to-end training tolerates a class that `limit` has removed
        require_all_classes(inputs.classifier.classes, images)


def _fit_head(inputs: RunInputs, detectors: Mapping[str, Detector]) -> float:
    """The pass also extracts the detectors' embeddings, which their fit and later runs then find in the cache."""
    layers = [layer for each in detectors.values() if isinstance(each, FittedDetector) for layer in each.layers]
    options: dict[str, Any] = inputs.scoring_options | {"precision": "float32", "evidence_device": torch.device("cpu")}
    splits = inputs.data.splits
    accuracy = 100 * fit_linear_probe(SharedPass(inputs.classifier, layers, **options), splits.train, splits.validation)
    log.info(f"Linear probe on frozen features: validation accuracy {accuracy:.1f}%")
    return accuracy
