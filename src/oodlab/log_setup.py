"""The default handler of the `oodlab` logger. Messages go to standard error, and results to standard output."""

import logging
import sys


class StandardErrorHandler(logging.Handler):
    """Writes each message to the current `sys.stderr`, above any active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr)


def configure_logger() -> None:
    """Show INFO messages, unless the caller has already set the logger's level or handlers."""
    logger = logging.getLogger("oodlab")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.handlers:
        logger.addHandler(StandardErrorHandler())
        logger.propagate = False
