"""Tell when an image classifier is wrong, or is shown something it was never trained on."""

import importlib
from typing import Any

from oodlab.log_setup import configure_logger

_MODULE_BY_NAME = {
    "OodlabError": "oodlab.errors",
    "run": "oodlab.cli.api",
    "evaluate": "oodlab.cli.api",
    "Guard": "oodlab.scoring.guard",
    "Verdict": "oodlab.scoring.guard",
    "DriftMonitor": "oodlab.scoring.drift",
}
__all__ = list(_MODULE_BY_NAME)

configure_logger()


def __getattr__(name: str) -> Any:
    """Import `name` on first use, so that `import oodlab` does not import torch."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'oodlab' has no attribute '{name}'")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
