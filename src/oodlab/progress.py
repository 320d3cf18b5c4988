"""Progress bars on standard error. They are hidden when the `oodlab` logger's level is above INFO."""

import logging
import sys
from collections.abc import Iterable, Iterator

from tqdm import tqdm

log = logging.getLogger(__name__)


def create_progress_bar(description: str, total: int | None, unit: str = "images") -> tqdm:
    """Return a bar that appears after a delay. If standard error is a file, it refreshes every 20 seconds."""
    delay, interval = (1, 0.1) if sys.stderr.isatty() else (10, 20)
    return tqdm(
        desc=description,
        total=total,
        unit=f" {unit}",
        leave=False,
        delay=delay,
        mininterval=interval,
        maxinterval=120,
        disable=not log.isEnabledFor(logging.INFO),
    )


def track_progress[T](items: Iterable[T], description: str, total: int | None, unit: str = "images") -> Iterator[T]:
    with create_progress_bar(description, total, unit) as bar:
        for item in items:
            yield item
            bar.update()
