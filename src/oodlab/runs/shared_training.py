"""Lets the jobs of a `train` sweep share what they would train alike, also when they run in parallel.

Each reusable stage has a key: the digest of the settings that determine it. A file per key lists the jobs that have
worked on the stage, and its lock is held by the one that is doing so.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from oodlab import distributed
from oodlab.detectors import Abnormality
from oodlab.files import write_atomically
from oodlab.runs.hardware import resolve_hardware
from oodlab.runs.identity import serialize_settings
from oodlab.runs.job import Job
from oodlab.runs.recipe_settings import (
    Settings,
    describe_abnormality_recipe,
    describe_classifier_recipe,
    flatten_settings,
    has_abnormality_module,
)
from oodlab.runs.run_directory import CHECKPOINTS, is_finished
from oodlab.runs.run_inputs import instantiate_detectors
from oodlab.training.classifier import ClassifierModule

log = logging.getLogger(__name__)

STAGES_DIRECTORY = ".trainings"
CLASSIFIER_STAGE, ABNORMALITY_STAGE, DETECTORS_STAGE = "classifier", "abnormality", "detectors"
SCORING_KEYS = {"detectors", "guard", "analysis", "metric", "logger", "cache", "batch_size", "num_workers"}


@contextmanager
def share_training(job: Job, sweep_directory: Path | None) -> Iterator[Job]:
    """Yield `job` with the jobs that it can build on. Wait for one that is still training, or take its place."""
    if not (sweep_directory and _can_share(job)):
        yield job
        return
    sources: dict[str, Path] = {}
    with ExitStack() as held_locks:
        for stage, settings in _describe_stages(job).items():
            path = (
                sweep_directory / STAGES_DIRECTORY / hashlib.sha256(serialize_settings(settings).encode()).hexdigest()
            )
            with ExitStack() as stack:
                stack.enter_context(_lock_stage(path))
                names = path.read_text("utf-8").splitlines() if path.exists() else []
                jobs = [Path(os.path.normpath(sweep_directory / name)) for name in names]
                if finished := next(filter(is_finished, jobs), None):
                    sources[stage] = finished
                    continue
                if stage != DETECTORS_STAGE and jobs:  # continue from the job that was interrupted last
                    sources[stage] = max([job.output_directory, *jobs], key=_get_checkpoint_time)
                with path.open("a", encoding="utf-8") as file:
                    print(os.path.relpath(job.output_directory, sweep_directory), file=file)
                held_locks.push(stack.pop_all())
        yield replace(job, shared_stages={stage: run for stage, run in sources.items() if run != job.output_directory})


def copy_shared_checkpoints(job: Job) -> None:
    """Copy the checkpoints of the job's shared stages, so that their phases continue, or are found complete."""
    for stage, source in job.shared_stages.items() if distributed.is_rank_zero() else ():
        for path in (source / CHECKPOINTS).rglob("[!.]*.ckpt"):
            relative_path = path.relative_to(source)
            is_classifier = Path(relative_path.parts[1]).stem == ClassifierModule.title
            if stage == (CLASSIFIER_STAGE if is_classifier else ABNORMALITY_STAGE):
                log.info(f"Reusing {relative_path} of job {source.name}, which has the same training settings.")
                with write_atomically(job.output_directory / relative_path) as partial:
                    shutil.copyfile(path, partial)
    distributed.wait_for_all_ranks()


def create_evaluation_job(job: Job) -> Job:
    """Return a job that loads the networks and fitted detectors of the finished job that `job` shares them with."""
    config = job.config.model_copy(update={"run": str(job.shared_stages[DETECTORS_STAGE]), "weights": None})
    instantiator = replace(job.instantiator, trust_code=True)  # that job has imported the same targets
    return replace(job, command="evaluate", config=config, instantiator=instantiator, validation_job=None)


def _can_share(job: Job) -> bool:
    """Ranks that torchrun or srun started would each wait for the lock. A cross-fitted run trains no network."""
    if job.command != "train" or job.resume or job.config.model.cross_fit:
        return False
    hardware = resolve_hardware(job.config.trainer)
    if hardware.world_size > 1 and hardware.create_environment().creates_processes_externally:
        return False
    has_module = any(isinstance(detector, Abnormality) for detector in instantiate_detectors(job).values())
    return has_module == has_abnormality_module(job.config)  # a recipe does not describe a subclass of the module


def _describe_stages(job: Job) -> dict[str, Settings]:
    """Return the settings that determine each stage, including those of the earlier stages."""
    config = job.config
    protocol = flatten_settings(config.model_dump(include={"ood", "split"}))  # its images are removed from outliers
    classifier = describe_classifier_recipe(config) | (protocol if config.model.recipe.outliers else {})
    classifier |= flatten_settings(config.model_dump(include={"seed", "run", "weights", "data_dir", "trainer"}))
    classifier |= flatten_settings({"callbacks": config.callbacks, "validation_job": str(job.validation_job)})
    stages = {CLASSIFIER_STAGE: classifier}
    if config.abnormality and (module := describe_abnormality_recipe(config)):
        stages[ABNORMALITY_STAGE] = classifier | module | (protocol if config.abnormality.outliers else {})
    targets = {name: node.get("_target_") for name, node in config.detectors.items()}
    detectors = flatten_settings(config.model_dump(exclude=SCORING_KEYS) | {"detectors": targets})
    return stages | {DETECTORS_STAGE: classifier | detectors}


@contextmanager
def _lock_stage(path: Path) -> Iterator[None]:
    path.parent.mkdir(exist_ok=True)
    lock = FileLock(path.with_suffix(".lock"))
    try:
        acquired = lock.acquire(timeout=0)
    except Timeout:
        log.info("Waiting for another job, which trains the same network.")
        acquired = lock.acquire(poll_interval=1)
    with acquired:
        yield


def _get_checkpoint_time(directory: Path) -> float:
    return max((path.stat().st_mtime for path in (directory / CHECKPOINTS).glob("[!.]*.ckpt")), default=0)
