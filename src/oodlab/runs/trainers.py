"""Lightning trainers, built from the `trainer` and `callbacks` configs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, ModelSummary, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from oodlab.errors import OodlabError, require_number, summarize_error
from oodlab.runs.hardware import Hardware
from oodlab.runs.instantiator import Instantiator
from oodlab.schema import Node, is_node
from oodlab.training.checkpoints import SafeCheckpointIO
from oodlab.training.lightning_compatibility import is_lightning_instance, use_pytorch_lightning


@dataclass(frozen=True)
class TrainerFactory:
    """Creates a new `Trainer`, with new instances of the user's callbacks, for each training phase and the test."""

    trainer_config: dict[str, Any]
    callback_nodes: dict[str, Node | None]
    instantiate: Instantiator
    hardware: Hardware
    output_directory: Path
    loggers: Sequence[Logger] = ()
    checkpoint_entries: dict[str, Any] = field(default_factory=dict)  # added to every checkpoint

    def check_config(self) -> None:
        """Raise before any work if the trainer or a callback cannot be built."""
        for key in ("logger", "callbacks"):
            if key in self.trainer_config:
                raise OodlabError(f"Unknown key 'trainer.{key}'. Did you mean '{key}'?")
        if self.trainer_config.get("overfit_batches"):
            raise OodlabError(
                "trainer.overfit_batches is not supported. limit=N trains on the same N images each epoch."
            )
        if self.trainer_config.get("precision") in ("16-true", "bf16-true"):
            raise OodlabError("True half precision would round the model's mean and std. Use bf16-mixed or 16-mixed.")
        if (max_epochs := self.trainer_config.get("max_epochs")) is not None:
            require_number("trainer.max_epochs", max_epochs, 1, whole=True)
        with self.open_trainer(self.trainer_config, self.create_callbacks(self.output_directory)):
            pass

    def with_loggers(self, loggers: Sequence[Logger]) -> Self:
        return replace(self, loggers=loggers)

    def create_callbacks(self, checkpoint_directory: Path) -> list[Any]:
        return [
            self.instantiate(f"callbacks.{name}", node, expected=Callback, dirpath=str(checkpoint_directory))
            for name, node in self.callback_nodes.items()
            if node is not None
        ]

    @contextmanager
    def open_test_trainer(self, callbacks: Sequence[Callback]) -> Iterator[Trainer]:
        """Precision and batch limits are for training, so the test uses only the hardware and the profiler."""
        user_callbacks = self.create_callbacks(self.output_directory)
        user_callbacks = [callback for callback in user_callbacks if not is_lightning_instance(callback, Checkpoint)]
        with self.open_trainer(
            {"profiler": self.trainer_config.get("profiler")}, [*callbacks, *user_callbacks]
        ) as trainer:
            yield trainer

    @contextmanager
    def open_trainer(
        self, config: dict[str, Any], callbacks: Sequence[Any], module: object = None
    ) -> Iterator[Trainer]:
        """Yield a trainer that accepts `module`, callbacks and loggers from either Lightning package."""
        arguments = {key: self._build_argument(f"trainer.{key}", value) for key, value in config.items()}
        if arguments.get("precision") == "auto":
            del arguments["precision"]
        plugins = arguments.get("plugins") or []
        plugins = plugins if isinstance(plugins, list) else [plugins]
        with use_pytorch_lightning([module, *callbacks, *self.loggers, *plugins, *arguments.values()]):
            defaults: dict[str, Any] = {
                "default_root_dir": self.output_directory,  # under SLURM, Lightning loads any hpc_ckpt file in it
                "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),
                "enable_model_summary": any(isinstance(callback, ModelSummary) for callback in callbacks),
            }
            fixed: dict[str, Any] = self.hardware.get_trainer_arguments() | {
                "callbacks": list(callbacks),
                "logger": list(self.loggers) or False,
                "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
            }
            fixed["plugins"] += [SafeCheckpointIO(self.checkpoint_entries), *plugins]
            try:
                trainer = Trainer(**defaults | arguments | fixed)
            except (MisconfigurationException, TypeError, ValueError) as error:
                raise OodlabError(f"Invalid trainer config: {summarize_error(error)}") from error
            # Lightning's SIGTERM handler broadcasts, which deadlocks unless every rank receives the signal at once.
            trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
            yield trainer

    def _build_argument(self, key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._build_argument(key, item) for item in value]
        return self.instantiate(key, value) if is_node(value) else value
