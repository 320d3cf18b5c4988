"""Selects the device, and the precision and batch size that suit it."""

import math

import torch

from oodlab.errors import OodlabError, require_choice, summarize_error
from oodlab.models.classifier import Classifier

PRECISIONS = ("auto", "float32", "float16", "bfloat16")


def get_default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def parse_device(name: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise OodlabError(f"The device '{name}' cannot be used: {summarize_error(error)}") from error


def has_float64(device: torch.device) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:  # as on MPS
        return False
    return True


def select_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype that `precision` names if `device` has instructions for it, else float32. "auto" is float16."""
    require_choice("precision", precision, PRECISIONS)
    if precision in ("auto", "float16") and device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if precision == "bfloat16" and _has_bfloat16_instructions(device) else torch.float32


def select_batch_size(classifier: Classifier, device: torch.device, dtype: torch.dtype, is_per_thread: bool) -> int:
    """On a CPU, activations should stay in cache: 8 images of 32 × 32 per core, or 32 to amortize large filters."""
    area = math.prod(classifier.preprocessing.size)
    filter_sizes = [layer.weight.numel() for layer in classifier.modules() if isinstance(layer, torch.nn.Conv2d)]
    if device.type == "cuda":
        return select_chunk_size(classifier, device)
    if device.type == "cpu" and filter_sizes:
        pixel_count = 2**15 if max(filter_sizes) > 2**19 and dtype == torch.float32 else 2**13
        batch_size = max(2, pixel_count // area) * (1 if is_per_thread and dtype == torch.float32 else 2)
        return max(4, batch_size) if area <= 256**2 else batch_size  # with fewer, Python's overhead per layer shows
    return max(16, min(512, 2**18 // area))


def select_chunk_size(classifier: Classifier, device: torch.device) -> int:
    """Return the number of images that are read, scored and cached together. On a GPU, 16 kB of memory per pixel."""
    pixel_count = torch.cuda.get_device_properties(device).total_memory // 2**14 if device.type == "cuda" else 2**19
    return 2 ** int(math.log2(max(32, min(4096, pixel_count / math.prod(classifier.preprocessing.size)))))


def _has_bfloat16_instructions(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
