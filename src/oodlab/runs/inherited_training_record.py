"""Reads the training record that a job inherits from the weights that it starts with."""

from pathlib import Path

import numpy as np

from oodlab.data.training_record import LEGACY_RECORD_FILE, Role, TrainingRecord
from oodlab.models.weights import read_tensors
from oodlab.runs.job import Job
from oodlab.runs.run_directory import CHECKPOINTS, MODEL
from oodlab.runs.selection_record import is_validation_job, merge_selection_record, read_selected_set_names
from oodlab.scoring.saved_model import WEIGHTS_FILE


def read_inherited_record(job: Job, stored_record: TrainingRecord) -> TrainingRecord:
    """`stored_record` is that of the model of `run=`. A resumed run's checkpoints supersede it, as they include it."""
    config = job.config
    checkpoint_paths = list((job.resume / CHECKPOINTS).glob("[!.]*.ckpt")) if job.resume else []
    record = TrainingRecord().merge(*(TrainingRecord.from_state(read_tensors(path)) for path in checkpoint_paths))
    if not len(record.rows):
        record = stored_record
        if config.weights and not config.run:
            record = TrainingRecord.from_state(read_tensors(Path(config.weights)))
        if job.validation_job:
            record = merge_selection_record(record, job.validation_job)
        if job.resume:  # a run of `tune` or `evaluate` has no checkpoint, but passes on the settings that it selected
            record = record.merge(_read_tuned_record(job.resume))

    run_directories = (config.run, job.resume, config.weights and Path(config.weights).parent.parent)
    legacy_runs = [Path(run) for run in run_directories if run and Path(run, MODEL, LEGACY_RECORD_FILE).exists()]
    legacy_hashes = [np.load(run / MODEL / LEGACY_RECORD_FILE) for run in legacy_runs]
    return record.merge(
        *(TrainingRecord.from_hashes(Role.TRAINED, image_hashes) for image_hashes in legacy_hashes),
        *map(read_selected_set_names, legacy_runs),
    )


def _read_tuned_record(directory: Path) -> TrainingRecord:
    record = TrainingRecord()
    if is_validation_job(directory):
        record = merge_selection_record(record, directory)
    elif (path := directory / MODEL / WEIGHTS_FILE).exists():
        record = TrainingRecord.from_state(read_tensors(path))
    return record.select_roles(Role.TUNED)
