"""The checkpoint from which a training phase resumes."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import TorchCheckpointIO

from oodlab.files import write_atomically
from oodlab.models.weights import CHECKPOINT_FORMAT, read_tensors


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically, adding `extra_entries` to each, and loads only tensors and plain values."""

    def __init__(self, extra_entries: dict[str, Any]) -> None:
        self.extra_entries = extra_entries

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        checkpoint = {
            key: value if key == "state_dict" else apply_to_collection(value, np.generic, np.generic.item)
            for key, value in checkpoint.items()
            if not key.endswith("hyper_parameters") or _is_plain(value)  # config.yaml has them too
        }
        with write_atomically(Path(path)) as partial, partial.open("wb") as file:
            torch.save(checkpoint | self.extra_entries | {"oodlab_format": CHECKPOINT_FORMAT}, file)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class ResumeCheckpoint(Checkpoint):
    """Overwrites `path` after every epoch, adding `metadata` and whether a callback has stopped the phase."""

    def __init__(self, path: Path, metadata: dict[str, Any]) -> None:
        self.path, self.metadata = path, metadata
        self.plateau_metrics: dict[int, float] = {}

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(self.path, weights_only=False)

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        stopped_early = trainer.should_stop and trainer.current_epoch + 1 >= (trainer.min_epochs or 0)
        checkpoint |= self.metadata | {"stopped_early": stopped_early, "directory": str(self.path.parent)}
        # Lightning steps plateau schedulers only after this hook, so their pending step is saved and replayed.
        checkpoint["plateau_metrics"] = {
            index: float(trainer.callback_metrics[config.monitor])
            for index, config in enumerate(trainer.lr_scheduler_configs)
            if config.reduce_on_plateau
            and config.interval == "epoch"
            and (trainer.current_epoch + 1) % config.frequency == 0
            and config.monitor in trainer.callback_metrics
        }

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        self.plateau_metrics = checkpoint.get("plateau_metrics", {})

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        for index, value in self.plateau_metrics.items():
            module.lr_scheduler_step(trainer.lr_scheduler_configs[index].scheduler, value)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load a checkpoint. Paths in its callbacks' states follow the run directory if that was moved or copied."""
    checkpoint = read_tensors(path)
    # 0.2.0 kept the wrapper of torch.compile.
    if any("._orig_mod." in key for key in checkpoint["state_dict"]):
        checkpoint["state_dict"] = {k.replace("._orig_mod.", "."): v for k, v in checkpoint["state_dict"].items()}
    if old_directory := checkpoint.get("directory"):
        checkpoint["callbacks"] = _replace_prefix(checkpoint.get("callbacks", {}), old_directory, str(path.parent))
    return checkpoint


def get_best_checkpoint_path(checkpoint: dict[str, Any]) -> Path | None:
    """Return the best checkpoint of the first `ModelCheckpoint` that monitors a metric, if there is one."""
    states = (state for state in checkpoint.get("callbacks", {}).values() if isinstance(state, dict))
    return next((Path(s["best_model_path"]) for s in states if s.get("monitor") and s.get("best_model_path")), None)


def _replace_prefix(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {_replace_prefix(key, old, new): _replace_prefix(item, old, new) for key, item in value.items()}
    return new + value.removeprefix(old) if isinstance(value, str) and value.startswith(old) else value


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str, torch.Tensor)
