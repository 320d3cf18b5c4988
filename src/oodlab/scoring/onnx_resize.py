"""`Preprocessing.resize_image` as an ONNX graph, in the fixed-point arithmetic of Pillow and torch.

ONNX's own Resize has two of the eight filters and does not round between its passes, which changes verdicts.
The decorated functions are ONNX Script: they are translated to graph nodes and never run in Python.
"""

# mypy: ignore-errors
# ONNX Script converts Python numbers and lists to tensors, which its type stubs do not allow.

import math

import numpy as np
import onnx_ir as ir
from onnx import TensorProto
from onnxscript import FLOAT, UINT8, OnnxFunction, optimizer, script
from onnxscript import opset20 as op

from oodlab.data.preprocessing import MAX_RESIZED_AREA_RATIO, Preprocessing
from oodlab.scoring.onnx_filters import FILTERS

OPSET_VERSION = op.version
FIXED_POINT_UNITS = 2.0 ** np.arange(23)  # Pillow uses the last; torch the last that keeps its weights in int16
FIXED_POINT_LUMA = np.array([19595, 38470, 7471], np.int32)  # Pillow's conversion to "L", in units of 2⁻¹⁶
REVERSED_AXES = np.array([1, 0])


@script(default_opset=op)
def round_to_float32(values):
    return op.Cast(op.Cast(values, to=TensorProto.FLOAT), to=TensorProto.DOUBLE)


@script(default_opset=op)
def resample_rows(image, indices, weights, unit):
    """Map uint8 (L, A, C) to (A, M, C), given `indices` and `weights` (taps, M). Memory does not grow with the taps."""
    weights = op.Unsqueeze(weights, [2, 3])
    total = op.Expand(unit / 2, op.Concat(op.Shape(indices, start=1), op.Shape(image, start=1), axis=0))
    tap_count = op.Squeeze(op.Shape(indices, end=1))
    for tap in range(tap_count):
        rows = op.Gather(image, op.Gather(indices, tap))
        total = total + op.Cast(rows, to=TensorProto.INT32) * op.Gather(weights, tap)
    return op.Transpose(op.Cast(op.Clip(total / unit, 0, 255), to=TensorProto.UINT8), perm=[1, 0, 2])


@script(default_opset=op)
def select_nearest_taps(length, start, step, count, is_torch):
    """Return indices and weights (1, count), and the weights' unit. Pillow accumulates `step`; torch multiplies."""
    positions = op.Range(op.CastLike(0, count), count, op.CastLike(1, count))
    accumulated = op.CumSum(op.Where(positions == 0, start + step / 2, step), op.Constant(value_int=0))
    centers = op.Where(is_torch, round_to_float32((positions + 0.5) * round_to_float32(step)), accumulated)
    indices = op.Unsqueeze(op.Cast(op.Min(centers, length - 1), to=TensorProto.INT64), [0])
    unit = op.Cast(1, to=TensorProto.INT32)
    return indices, op.Expand(unit, op.Shape(indices)), unit


def _build_tap_function(interpolation: str) -> OnnxFunction:
    """Return a function like `select_nearest_taps`, whose output pixel i is centered on start + (i + ½) step."""
    if interpolation == "nearest":
        return select_nearest_taps
    compute_weights, support = FILTERS[interpolation]

    @script(default_opset=op)
    def compute_filter_taps(length, start, step, count, is_torch):
        zero, one = op.CastLike(0, count), op.CastLike(1, count)
        centers = start + (op.Range(zero, count, one) + 0.5) * step
        stretch = op.Max(step, 1)  # the antialiasing
        radius = op.Where((count == length) & (step == 1), 0.5, stretch * support)  # an unchanged axis is copied
        offsets = op.Unsqueeze(op.Range(zero, 2 * op.Ceil(radius) + 1, one), [1])
        indices = op.Max(op.Floor(centers - radius + 0.5), 0) + offsets
        is_inside = indices < op.Min(op.Floor(centers + radius + 0.5), length)
        weights = op.Where(is_inside, compute_weights((indices - centers + 0.5) * (1 / stretch)), 0)
        weights = weights / op.ReduceSum(weights, [0])
        is_largest_unit = is_torch & (2 * op.ReduceMax(weights, keepdims=0) * FIXED_POINT_UNITS + 0.5 >= 32768)
        unit = op.ReduceMin(op.Where(is_largest_unit, FIXED_POINT_UNITS, op.ReduceMax(FIXED_POINT_UNITS)), keepdims=0)
        return (
            op.Cast(op.Min(indices, length - 1), to=TensorProto.INT64),
            op.Cast(weights * unit + op.Sign(weights) / 2, to=TensorProto.INT32),
            op.Cast(unit, to=TensorProto.INT32),
        )

    return compute_filter_taps


def _build_axis_function(interpolation: str) -> OnnxFunction:
    compute_taps = _build_tap_function(interpolation)

    @script(default_opset=op)
    def compute_axis_taps(axis, shape, starts, steps, counts, skipped, kept, is_torch):
        """Return the taps of the `kept` output pixels of `axis`, which follow the `skipped` ones."""
        indices, weights, unit = compute_taps(shape[axis], starts[axis], steps[axis], counts[axis], is_torch)
        columns = op.Range(skipped[axis], skipped[axis] + kept[axis], op.CastLike(1, kept))
        columns = op.Cast(columns, to=TensorProto.INT64)
        return op.Gather(indices, columns, axis=1), op.Gather(weights, columns, axis=1), unit

    return compute_axis_taps


def _build_size_function(preprocessing: Preprocessing) -> OnnxFunction:
    """Return `Preprocessing._compute_resized_size` for a float64 (height, width)."""
    size, scaled_size = np.array(preprocessing.size, float), np.array(preprocessing.scaled_size, float)
    max_aspect_ratio = np.array(0 if preprocessing.squash else preprocessing.max_aspect_ratio or math.inf, float)

    @script(default_opset=op)
    def compute_fitting_size(shape):
        return op.Max(op.Round(shape / op.ReduceMax(shape / scaled_size)), 1)

    @script(default_opset=op)
    def compute_covering_size(shape):
        reversed_shape = op.Gather(shape, REVERSED_AXES)
        aspect_ratio = op.ReduceMax(shape * op.Gather(size, REVERSED_AXES) / (reversed_shape * size))
        covering_size = op.Max(scaled_size, op.Floor(op.Gather(scaled_size, REVERSED_AXES) * shape / reversed_shape))
        return op.Where(aspect_ratio > max_aspect_ratio, scaled_size, covering_size)

    return compute_fitting_size if preprocessing.border and not preprocessing.squash else compute_covering_size


def build_resize_model(preprocessing: Preprocessing) -> ir.Model:
    """Return a graph from `image`, uint8 RGB (height, width, 3), to pixels (1, C, H, W) from 0 to 1."""
    compute_resized_size = _build_size_function(preprocessing)
    compute_axis_taps = _build_axis_function(preprocessing.interpolation)
    size, padding_color = np.array(preprocessing.size, float), np.array(preprocessing.padding_color, np.int32)
    max_area = np.array(0 if preprocessing.legacy_decoding else MAX_RESIZED_AREA_RATIO * size.prod(), float)
    is_gray, floors_crop = preprocessing.channels == 1, preprocessing.resize_library == "transformers"
    uses_torch = np.array(preprocessing.torch_resize_mode is not None)

    @script(default_opset=op)
    def resize_image(image: UINT8["height", "width", 3]) -> FLOAT:  # noqa: F821, UP037
        if is_gray:
            luma = op.ReduceSum(op.Cast(image, to=TensorProto.INT32) * FIXED_POINT_LUMA, [2])
            source = op.Cast((luma + 32768) / 65536, to=TensorProto.UINT8)
        else:
            source = image
        shape = op.Cast(op.Shape(image, end=2), to=TensorProto.DOUBLE)
        resized_size = compute_resized_size(shape)
        kept = op.Min(size, resized_size)
        if floors_crop:  # noqa: SIM108 (ONNX Script has no conditional expression)
            corner = op.Floor((resized_size - kept) / 2)
        else:
            corner = op.Round((resized_size - kept) / 2)

        # With a box, which Pillow holds as float32, only the kept region is resampled.
        has_box = resized_size[0] * resized_size[1] > max_area
        is_torch = op.Not(has_box) & uses_torch
        starts = op.Where(has_box, round_to_float32(corner * shape / resized_size), 0)
        ends = op.Where(has_box, round_to_float32((corner + kept) * shape / resized_size), shape)
        counts, skipped = op.Where(has_box, kept, resized_size), op.Where(has_box, 0, corner)
        steps = round_to_float32(ends - starts) / counts
        rows, row_weights, row_unit = compute_axis_taps(0, shape, starts, steps, counts, skipped, kept, is_torch)
        columns, weights, unit = compute_axis_taps(1, shape, starts, steps, counts, skipped, kept, is_torch)

        # Each pass rounds to uint8, so the order matters. Pillow starts with the rows only if they shrink far more.
        shrinkage = shape - counts
        if op.Not(is_torch) & (shrinkage[0] > op.Max(2 * shrinkage[1], 0)):
            resized = resample_rows(resample_rows(source, rows, row_weights, row_unit), columns, weights, unit)
        else:
            transposed = resample_rows(op.Transpose(source, perm=[1, 0, 2]), columns, weights, unit)
            resized = op.Transpose(resample_rows(transposed, rows, row_weights, row_unit), perm=[1, 0, 2])

        before = op.Floor((size - kept) / 2)
        pads = op.Cast(op.Concat(before, size - kept - before, axis=0), to=TensorProto.INT64)
        padded = op.Pad(op.Cast(resized, to=TensorProto.INT32) - padding_color, pads, None, [0, 1]) + padding_color
        return op.Unsqueeze(op.Transpose(op.Cast(padded, to=TensorProto.FLOAT), perm=[2, 0, 1]), [0]) / 255

    model = optimizer.optimize(ir.from_proto(resize_image.to_model_proto(ir_version=10)))
    # Inlining repeats names across subgraphs, and the names must also differ from those of the guard's graph.
    values = [value for node in model.graph.all_nodes() for value in node.outputs]
    initializers = [value for graph in model.graphs() for value in graph.initializers.values()]
    for index, item in enumerate([*model.graph.all_nodes(), *values, *initializers]):
        item.name = f"resize/{index}"
    model.graph.outputs[0].shape = ir.Shape([1, *preprocessing.shape])
    return model
