"""The callbacks that every training phase uses: seeding and progress."""

import logging
import time
from typing import Any

from pytorch_lightning import Callback, Trainer

from oodlab.progress import create_progress_bar

log = logging.getLogger(__name__)

WARMUP_STEP_COUNT = 2


class EpochSeeding(Callback):
    """Reseeds torch at the start of each epoch, so that a resumed run repeats an uninterrupted one exactly."""

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        # Loader workers prefetch before Lightning has restored its epoch counter.
        trainer.datamodule.first_epoch = checkpoint["epoch"] + 1

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        trainer.datamodule.seed_epoch()


class TrainingProgress(Callback):
    """Shows a progress bar for the phase `title`, its estimated duration, and its metrics at most every 5 seconds."""

    def __init__(self, title: str) -> None:
        self.title = title

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if hasattr(self, "bar"):
            self.bar.close()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        step_count = ((trainer.max_epochs or 1) - trainer.current_epoch) * trainer.num_training_batches
        if trainer.max_steps > 0:
            step_count = min(step_count, trainer.max_steps - trainer.global_step)
        self.total_step_count = None if step_count == float("inf") else int(step_count)
        self.bar = create_progress_bar(f"Training the {self.title}", self.total_step_count, "steps")
        self.step_count, self.has_estimate = 0, False
        self.warmup_end_time = self.last_report_time = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self.bar.update()
        self.step_count += 1
        if self.step_count <= WARMUP_STEP_COUNT:
            self.warmup_end_time = time.monotonic()
        elif not self.has_estimate and self.total_step_count and time.monotonic() - self.warmup_end_time > 3:
            self.has_estimate = True
            step_seconds = (time.monotonic() - self.warmup_end_time) / (self.step_count - WARMUP_STEP_COUNT)
            seconds = step_seconds * self.total_step_count
            log.info(f"Estimated time to train the {self.title}: {format_duration(seconds)} on {module.device.type}.")
            if seconds > 3600:
                log.info(
                    "trainer.max_epochs=N scales the schedule to N epochs; evaluate.py weights=FILE skips training."
                )

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        if self.step_count and time.monotonic() - self.last_report_time > 5:
            self._report_metrics(trainer)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self.bar.close()
        self._report_metrics(trainer)

    def _report_metrics(self, trainer: Trainer) -> None:
        self.last_report_time = time.monotonic()
        metrics = [
            f"{name} {float(value):.4g}"
            for name, value in sorted(trainer.callback_metrics.items())
            if not name.startswith((f"{self.title}/", "lr-"))
        ]
        log.info(f"{self.title.capitalize()}, epoch {trainer.current_epoch}/{trainer.max_epochs}: {', '.join(metrics)}")


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.0f} seconds"
