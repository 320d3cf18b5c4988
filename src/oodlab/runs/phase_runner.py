"""Runs a training phase, resuming from its checkpoint if there is one."""

import logging
import shutil
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn

from oodlab import distributed
from oodlab.errors import OodlabError, summarize_error
from oodlab.files import write_atomically
from oodlab.models.weights import load_state_strictly
from oodlab.runs.phase_planning import Phase
from oodlab.runs.run_directory import CHECKPOINTS
from oodlab.runs.trainers import TrainerFactory
from oodlab.scoring.devices import select_dtype
from oodlab.training.abnormality import DecoderModule, RedLayersModule
from oodlab.training.callbacks import EpochSeeding, TrainingProgress
from oodlab.training.checkpoints import ResumeCheckpoint, get_best_checkpoint_path, read_checkpoint
from oodlab.training.classifier import ClassifierModule

log = logging.getLogger(__name__)

LATER_PHASES = {module.title: module for module in (DecoderModule, RedLayersModule)}


def check_checkpoints_match(run_directory: Path, data_digest: str) -> None:
    for path in (run_directory / CHECKPOINTS).glob("[!.]*.ckpt"):
        if read_checkpoint(path).get("data_digest", data_digest) != data_digest:
            raise OodlabError(
                f"Cannot resume {run_directory}: its classes or training images have changed. Restore them, start "
                f"a new run, or start from its weights with weights={path}"
            )


def copy_checkpoints(source: Path, destination: Path) -> None:
    """Copy those of the run directory `source` that `destination` does not have yet."""
    if distributed.is_rank_zero():
        for path in (source / CHECKPOINTS).rglob("[!.]*.ckpt"):
            if not (target := destination / path.relative_to(source)).exists():
                with write_atomically(target) as partial:
                    shutil.copyfile(path, partial)
    distributed.wait_for_all_ranks()


def run_phase(phase: Phase, trainers: TrainerFactory, data_digest: str) -> None:
    """Leaves the module with the last epoch's weights, or the best epoch's if a `ModelCheckpoint` monitors a metric."""
    path = trainers.output_directory / CHECKPOINTS / f"{phase.title.replace(' ', '_')}.ckpt"
    metadata = {"builds_on": phase.get_dependencies(), "data_digest": data_digest}
    checkpoint = read_checkpoint(path) if path.exists() else {}
    is_resumed = checkpoint.get("builds_on") == metadata["builds_on"]
    if is_resumed:
        if isinstance(phase.module, ClassifierModule):  # version 0.2.0 widened a single-logit head to two outputs
            phase.module.classifier.match_head_width(checkpoint["state_dict"], "classifier.network.")
        load_state_strictly(phase.module, checkpoint["state_dict"], path)
    if not (is_resumed and (checkpoint.get("stopped_early") or checkpoint["epoch"] + 1 >= phase.epoch_count)):
        if is_resumed:
            log.info(f"Resuming the {phase.title} after epoch {checkpoint['epoch'] + 1}.")
        checkpoint = _fit_phase(phase, trainers, ResumeCheckpoint(path, metadata), is_resumed)
    if best_path := distributed.gather_objects(get_best_checkpoint_path(checkpoint))[0]:
        best = read_checkpoint(best_path)
        log.info(f"Using the best checkpoint of the {phase.title}, from epoch {best['epoch'] + 1}.")
        load_state_strictly(phase.module, best["state_dict"], best_path)
    distributed.broadcast_buffers(phase.module.float().eval())


def _fit_phase(
    phase: Phase, trainers: TrainerFactory, resume_checkpoint: ResumeCheckpoint, is_resumed: bool
) -> dict[str, Any]:
    """Return the callbacks' final states, in the form of a checkpoint."""
    config = trainers.trainer_config | {"max_epochs": phase.epoch_count}
    if config.get("precision", "auto") == "auto" and _is_faster_in_bfloat16(
        phase.module, trainers.hardware.get_device()
    ):
        config["precision"] = "bf16-mixed"
    user_callbacks = [
        callback
        for callback in trainers.create_callbacks(resume_checkpoint.path.with_suffix(""))
        if _is_logged_in_phase(getattr(callback, "monitor", None), phase.title)
    ]
    callbacks = [EpochSeeding(), TrainingProgress(phase.title), *user_callbacks]
    callbacks += [resume_checkpoint] if config.get("enable_checkpointing", True) else []
    # A user's module keeps the layers that it has put into evaluation mode.
    module = phase.module if phase.module.training and not hasattr(phase.module, "recipe") else phase.module.train()
    with trainers.open_trainer(config, callbacks, module) as trainer:
        try:
            trainer.fit(module, datamodule=phase.data, ckpt_path=resume_checkpoint.path if is_resumed else None)
        except (MisconfigurationException, RuntimeError) as error:
            monitors = {getattr(callback, "monitor", None) for callback in user_callbacks} - {*trainer.callback_metrics}
            if isinstance(error, MisconfigurationException) or any(name and name in str(error) for name in monitors):
                raise OodlabError(f"Cannot train the {phase.title}: {summarize_error(error)}") from error
            raise
        return {"callbacks": dict(enumerate(callback.state_dict() for callback in trainer.checkpoint_callbacks))}


def _is_logged_in_phase(metric: str | None, title: str) -> bool:
    """The classifier phase is assumed to log any unknown `metric`, since a user's module may do so."""
    if metric is None or metric.startswith(f"{title}/"):
        return True
    if title in LATER_PHASES:
        return metric in ("train/loss", *(f"val/{name}" for name in LATER_PHASES[title].validation_metrics))
    return metric.partition("/")[0] not in LATER_PHASES


def _is_faster_in_bfloat16(module: nn.Module, device: torch.device) -> bool:
    has_convolutions = any(isinstance(layer, nn.Conv2d) for layer in module.modules())
    return has_convolutions and select_dtype("bfloat16", device) == torch.bfloat16
