"""Pillow's resampling filters as ONNX functions, which map float64 distances in pixels to weights."""

# mypy: ignore-errors
# ONNX Script converts Python numbers and lists to tensors, which its type stubs do not allow.

import numpy as np
from onnxscript import opset20 as op
from onnxscript import script

# ONNX Script stores a Python float as float32, which would round these.
PI = np.array(np.pi)
HAMMING_OFFSET, HAMMING_AMPLITUDE = np.array(np.float32(0.54), float), np.array(np.float32(0.46), float)


@script(default_opset=op)
def compute_sinc(x):
    return op.Where(x == 0, op.CastLike(1, x), op.Sin(PI * x) / (PI * x))


@script(default_opset=op)
def compute_box_weights(x):
    return op.CastLike((x > -0.5) & (x <= 0.5), x)


@script(default_opset=op)
def compute_bilinear_weights(x):
    return op.Max(1 - op.Abs(x), 0)


@script(default_opset=op)
def compute_hamming_weights(x):
    window = HAMMING_OFFSET + HAMMING_AMPLITUDE * op.Sin(PI * (x + 0.5))
    return op.Where(op.Abs(x) < 1, compute_sinc(x) * window, 0)


@script(default_opset=op)
def compute_bicubic_weights(x):
    """Keys (1981), with a = −0.5."""
    t = op.Min(op.Abs(x), 2)
    return op.Where(t < 1, (1.5 * t - 2.5) * t * t + 1, (((t - 5) * t + 8) * t - 4) * -0.5)


@script(default_opset=op)
def compute_lanczos_weights(x):
    return op.Where(op.Abs(x) < 3, compute_sinc(x) * compute_sinc(x / 3), 0)


@script(default_opset=op)
def compute_mks2013_weights(x):
    """Costella's Magic Kernel Sharp 2013."""
    t = op.Min(op.Abs(x), 2.5)
    outer = op.Where(t < 1.5, (1 - t) * (1.75 - t), (t - 2.5) * (t - 2.5) / -8)
    return op.Where(t < 0.5, 1.0625 - 1.75 * t * t, outer)


@script(default_opset=op)
def compute_mks2021_weights(x):
    """Costella's Magic Kernel Sharp 2021."""
    t = op.Min(op.Abs(x), 4.5)
    tail = op.Where(t < 3.5, (t - 3) * (t - 3.75) / 36, (t - 4.5) * (t - 4.5) / -288)
    outer = op.Where(t < 2.5, (t - 2) * (65 - 24 * t) / 144, tail)
    middle = op.Where(t < 1.5, (t - 1) * (140 * t - 239) / 144, outer)
    return op.Where(t < 0.5, (577 - 956 * t * t) / 576, middle)


FILTERS = {  # each with its support radius; "nearest" selects pixels and has no weights
    "box": (compute_box_weights, 0.5),
    "bilinear": (compute_bilinear_weights, 1.0),
    "hamming": (compute_hamming_weights, 1.0),
    "bicubic": (compute_bicubic_weights, 2.0),
    "lanczos": (compute_lanczos_weights, 3.0),
    "mks2013": (compute_mks2013_weights, 2.5),
    "mks2021": (compute_mks2021_weights, 4.5),
}
