"""Loads and checks everything that a job uses, so that no input error surfaces after the long work."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pytorch_lightning import LightningDataModule

from oodlab.data.builtin.sources import get_default_data_directory
from oodlab.data.class_names import format_name_list, map_class_indices
from oodlab.data.cross_fit_splits import CrossFitSplits
from oodlab.data.io.arrays import ImageArrays
from oodlab.data.io.image_lists import find_openood_list, open_list_dataset
from oodlab.data.labeled_dataset import LabeledDataset, open_builtin_dataset, open_digits
from oodlab.data.ood_sets import OodSetRequest
from oodlab.data.preprocessing import Preprocessing
from oodlab.data.splits import Splits
from oodlab.data.suite import Suite
from oodlab.data.training_record import Role, TrainingRecord
from oodlab.data.user_images import open_user_dataset
from oodlab.data.value_range import check_value_range, split_with_value_range
from oodlab.detectors import Detector
from oodlab.errors import OodlabError
from oodlab.models.classifier import Classifier
from oodlab.runs.classifier_factory import build_classifier
from oodlab.runs.config import DataConfig, RunConfig
from oodlab.runs.cross_fit_config import confirm_cross_fitting
from oodlab.runs.extension import add_new_classes
from oodlab.runs.hardware import resolve_hardware
from oodlab.runs.inherited_training_record import read_inherited_record
from oodlab.runs.instantiator import Instantiator
from oodlab.runs.job import Job
from oodlab.runs.loggers import instantiate_loggers
from oodlab.runs.manifest import describe_job
from oodlab.runs.run_directory import MODEL
from oodlab.runs.run_set import read_selected_settings
from oodlab.runs.selection_record import record_validation_sets, require_unselected_test_sets
from oodlab.runs.trainers import TrainerFactory
from oodlab.scoring.cache import Cache
from oodlab.scoring.calibration import require_calibration_size
from oodlab.scoring.devices import select_chunk_size
from oodlab.scoring.saved_model import DESCRIPTION_FILE, load_model
from oodlab.training.datamodule import OodDataModule
from oodlab.training.samplers import seed_generators, use_seed
from oodlab.training.user_data_reader import UserDataReader
from oodlab.training.user_datamodule import UserOodDataModule

log = logging.getLogger(__name__)

SYNTHETIC_SET_SIZE_RANGE = (100, 10_000)  # a synthetic OOD set has the size of the ID test set, clipped to this
BACKBONE_NOISE_SET_SIZE = 16  # for a large backbone, whose time should go to real images
USER_DATASETS = ("folder", "lists", "custom")


@dataclass(frozen=True)
class RunInputs:
    """What the steps of a command read.

    Attributes:
        stored_detectors: The detectors saved by the run that `run=` names.
        writes_guard: Whether the test stage calibrates and saves a guard.
        scoring_options: `device`, `cache`, `batch_size` and `precision`, as `Scorer` and `SharedPass` take them.
        loggers: The configured loggers, which `open_loggers` starts.
        provenance: The entries of manifest.json that describe how the job was started.
    """

    classifier: Classifier
    data: OodDataModule
    stored_detectors: dict[str, Detector]
    writes_guard: bool
    scoring_options: dict[str, Any]
    trainers: TrainerFactory
    loggers: list[Any]
    provenance: dict[str, Any]


def instantiate_detectors(job: Job) -> dict[str, Detector]:
    nodes = job.config.detectors.items()
    return {name: job.instantiator(f"detectors.{name}", node, expected=Detector) for name, node in nodes}


def load_run_inputs(job: Job, trains_classifier: bool = False, load_validation_ood: bool = False) -> RunInputs:
    config, python_inputs = job.config, job.python_inputs
    is_trained = bool(config.run or config.weights or config.model.pretrained or python_inputs.network is not None)
    if not (trains_classifier or is_trained):
        raise OodlabError("There is nothing to evaluate. Give run=DIR, or weights=FILE with its model= and data=.")
    hardware = resolve_hardware(config.trainer)
    trainers = TrainerFactory(config.trainer, config.callbacks, job.instantiator, hardware, job.output_directory)
    trainers.check_config()
    loggers = instantiate_loggers(config.logger, job.instantiator, job.output_directory)
    test_entries: dict[str, Any] = {"test": [*config.ood.test, *python_inputs.ood_arrays]}
    suite = Suite(**config.ood.model_dump(exclude={"hints"}) | test_entries, arrays=python_inputs.ood_arrays)

    seed_generators(config.seed)
    data_directory = Path(config.data_dir) if config.data_dir else get_default_data_directory()
    user_data = _load_user_data(config, job.instantiator) if config.data.name == "custom" else None
    if user_data:
        dataset = user_data.open_dataset(config.data.detect_near_duplicates)
    else:
        dataset = _open_dataset(config.data, python_inputs.arrays, data_directory, config.limit, config.model.cross_fit)

    stored_detectors: dict[str, Detector] = {}
    if config.run:
        if not Path(config.run, MODEL, DESCRIPTION_FILE).exists():
            raise OodlabError(f"{config.run} holds no model. If its training was interrupted, use resume={config.run}")
        saved = load_model(Path(config.run, MODEL), python_inputs.network, job.instantiator.trust_code)
        classifier, stored_detectors = saved.classifier, saved.detectors
        classifier.preprocessing = classifier.preprocessing.override_decoding(
            config.model.value_range, config.model.fourth_band
        )
        if trains_classifier:
            add_new_classes(config, classifier, dataset.classes)
    else:
        defaults = {"mean": user_data.mean, "std": user_data.std} if user_data else {}
        classifier = build_classifier(config, dataset, python_inputs.network, defaults, trains_classifier, is_trained)

    class_indices = map_class_indices(dataset.classes, classifier.classes)
    record = read_inherited_record(job, classifier.training_record)
    require_unselected_test_sets(record, config.ood)
    classifier.preprocessing, all_splits = _split_dataset(config, dataset, classifier.preprocessing, trains_classifier)
    all_splits = confirm_cross_fitting(job, all_splits, record)
    all_splits, classifier.training_record = _exclude_recorded_images(all_splits, record, config.data)
    all_splits = _map_to_model_classes(config, all_splits, dataset.classes, class_indices)
    splits = all_splits.map_splits(lambda images: images.take_first(config.limit))
    if job.command == "train":  # a user's loader draws its own `limit` images
        classifier.record_images(Role.TRAINED, (all_splits if user_data else splits).train)
        classifier.record_images(Role.TUNED, splits.validation)
    writes_guard = _check_calibration_size(config, all_splits)

    synthetic_count = int(np.clip(len(all_splits.test), *SYNTHETIC_SET_SIZE_RANGE))
    if config.model.hints.get("auto_detector") and suite.name == "noise":
        synthetic_count = BACKBONE_NOISE_SET_SIZE
    preprocessing = classifier.preprocessing
    request = OodSetRequest("", preprocessing, data_directory, config.limit, synthetic_count, lambda: splits.train)
    test_ood = [
        *(images.take_first(config.limit) for images in all_splits.unknown),
        *suite.load_sets(suite.test, request),
    ]
    if config.data.name in USER_DATASETS:
        test_ood = all_splits.exclude_id_images(test_ood)
    test_ood = classifier.training_record.exclude_from_ood_sets(test_ood)
    chunk_size = max(select_chunk_size(classifier, hardware.get_device()), config.batch_size or 0)
    create_module: Callable[..., OodDataModule] = partial(UserOodDataModule, user_data) if user_data else OodDataModule
    data = create_module(
        splits, suite, request, test_ood, config.split, load_validation_ood, chunk_size, config.num_workers, all_splits
    )
    if load_validation_ood or config.split == "val":
        classifier.training_record = record_validation_sets(classifier.training_record, data, config.ood)
    for images in (*data.ood_sets["test"], *data.ood_sets["val"]):
        classifier.check_input(images.read_pixels(slice(1)), f"the set '{images.name}'")
    if config.analysis and len(data.get_sets()) < 2:
        raise OodlabError("analysis= requires at least one OOD set.")

    cache = Cache(Path(config.cache.dir).expanduser() if config.cache.dir else None, config.cache.max_gb * 1e9)
    scoring_options = config.model_dump(include={"batch_size", "precision"}) | {
        "device": hardware.get_device(),
        "cache": cache,
    }
    provenance = describe_job(job, trains_classifier)
    if source := job.validation_job or config.run:
        provenance["selected_by_sweep"] = read_selected_settings(Path(source))
    return RunInputs(classifier, data, stored_detectors, writes_guard, scoring_options, trainers, loggers, provenance)


def _open_dataset(
    data: DataConfig, arrays: ImageArrays | None, data_directory: Path, limit: int | None, cross_fit: bool
) -> LabeledDataset:
    path, seed = Path(data.path or "."), data.split_seed
    if data.name == "folder" and not (arrays or data.path):
        raise OodlabError("Give the images with data.path=: class directories, a CSV of labels or an .npz file.")
    grouping = data.model_dump(include={"group", "detect_near_duplicates"})
    openers: dict[str, Callable[[], LabeledDataset]] = {
        "folder": lambda: open_user_dataset(
            arrays or path,
            seed,
            data.unknown_classes,
            data.trained_elsewhere,
            data.all_held_out,
            limit,
            data.layout,
            cross_fit=cross_fit,
            **grouping,
        ),
        "lists": lambda: open_list_dataset(path, seed, limit, **grouping),
        "openood": lambda: open_list_dataset(find_openood_list(path, data.name.removeprefix("openood_")), seed, limit),
        "digits": lambda: open_digits(seed),
    }
    return openers.get(data.name.partition("_")[0], lambda: open_builtin_dataset(data.name, data_directory))()


def _load_user_data(config: RunConfig, instantiate: Instantiator) -> UserDataReader:
    data, model = config.data, config.model
    if not data.target:
        raise OodlabError("data=custom requires data.target=package.module.Name, a LightningDataModule or its factory.")
    normalizations = (None if None in (each.mean, each.std) else (each.mean, each.std) for each in (data, model))
    with use_seed(data.split_seed):  # a factory, a constructor or `prepare_data` may draw the splits
        module = instantiate("data.target", {"_target_": data.target, **data.options}, expected=LightningDataModule)
        return UserDataReader(module, data.split_seed, next(normalizations), next(normalizations), config.limit)


def _split_dataset(
    config: RunConfig, dataset: LabeledDataset, preprocessing: Preprocessing, trains_classifier: bool
) -> tuple[Preprocessing, Splits]:
    """Return `preprocessing`, with the training split's `value_range` if the classifier is new, and the splits."""
    if trains_classifier and not config.run:
        return split_with_value_range(dataset, preprocessing)
    splits = dataset.split(preprocessing)
    if not config.run:
        check_value_range(dataset, preprocessing, splits.validation.ids)
    return preprocessing, splits


def _exclude_recorded_images(splits: Splits, record: TrainingRecord, data: DataConfig) -> tuple[Splits, TrainingRecord]:
    """Return splits that hold out no image of `record`, and the record with these splits as its own."""
    if isinstance(splits, CrossFitSplits):
        return splits.exclude_recorded_images(record)
    if data.name == "folder" and splits.unread is None:
        record = record.add_missing_signatures(splits.train, splits.validation, splits.calibration, splits.test)
    splits = record.exclude_from_splits(splits)
    return splits, record.replace_own_splits(splits)


def _map_to_model_classes(config: RunConfig, splits: Splits, classes: list[str], class_indices: np.ndarray) -> Splits:
    """Return `splits` with the model's class indices. Log their sizes, and raise if a required one is empty."""
    splits = splits.map_splits(lambda images: images.remap_labels(class_indices))
    if config.data.name in ("digits", *USER_DATASETS):
        log.info("Images: " + ", ".join(f"{size:,} {name}" for name, size in splits.get_sizes().items() if size))
    if empty_splits := [name for name in ("validation", "test") if not len(getattr(splits, name))]:
        raise OodlabError(f"There are too few images: none is left for {' or '.join(empty_splits)}.")
    is_tested = np.isin(class_indices, np.asarray(splits.test.labels))
    if not config.limit and (untested := np.array(classes)[~is_tested].tolist()):
        log.info(f"These classes have no test image, so no metric covers them: {format_name_list(untested)}")
    return splits


def _check_calibration_size(config: RunConfig, splits: Splits) -> bool:
    """Return whether a guard is written. Too few calibration images are an error, unless `limit` is the cause."""
    if config.split != "test" or config.guard.accept is None:
        return False
    try:
        if config.limit:
            require_calibration_size(config.limit, config.guard.accept)
    except OodlabError as reason:
        log.info(f"With limit={config.limit} no guard will be written. {reason}")
        return False
    is_cross_fitted, images = isinstance(splits, CrossFitSplits), splits.calibration
    require_calibration_size(len(set(images.duplicate_ids) if is_cross_fitted else images), config.guard.accept)
    return True
