"""Overrides of the caller's numerical settings, so that scores do not depend on them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter

import torch

# Each inherits `fp32_precision` from an earlier one, unless it has been set itself.
SCOPE_NAMES = (
    *("backends", "backends.cudnn", "backends.mkldnn"),
    *("backends.cuda.matmul", "backends.cudnn.conv", "backends.cudnn.rnn"),
    *("backends.mkldnn.matmul", "backends.mkldnn.conv", "backends.mkldnn.rnn"),
)
PRECISION_SCOPES = attrgetter(*SCOPE_NAMES)(torch)


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable what a caller such as Lightning may have enabled: inference mode, autocast, and TF32 or bfloat16 kernels.

    The caller's settings are restored on exit, and cuDNN's `deterministic` and `benchmark` stay as they are.
    """
    with ExitStack() as stack, torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        for scope in PRECISION_SCOPES:
            if scope.fp32_precision != "ieee":  # restoring an inherited value would end the inheritance
                stack.callback(setattr, scope, "fp32_precision", scope.fp32_precision)
                scope.fp32_precision = "ieee"
        yield
