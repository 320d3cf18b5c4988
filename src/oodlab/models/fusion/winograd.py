"""3 × 3 convolution by Winograd's F(4 × 4, 3 × 3), with a quarter of the multiplications (Lavin & Gray 2016).

A 6 × 6 input tile d gives the 4 × 4 output tile Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A. Summed over channels, the elementwise
product is 36 matrix products. oneDNN has no such kernel for x86. The relative error is about 2e-6.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

# The matrices for the interpolation points 0, ±1, ±2 and ∞.
INPUT_TRANSFORM = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
FILTER_TRANSFORM = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
OUTPUT_TRANSFORM = torch.tensor([[1.0, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])

CHUNK_TILE_COUNT = 128  # keeps the transformed tiles in cache
MIN_TILE_COUNT = 12  # with fewer, reading the filters, which are four times as large, costs more than is saved


def count_tiles(x: Tensor) -> int:
    return len(x) * math.prod(_get_grid_shape(x))


def transform_filters(weight: Tensor) -> Tensor:
    """Map `weight` (K, C, 3, 3) to (36, C, K)."""
    filters = weight.permute(2, 3, 1, 0).reshape(9, -1)
    return (torch.kron(FILTER_TRANSFORM, FILTER_TRANSFORM) @ filters).view(36, weight.shape[1], -1)


def compute_convolution(x: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
    """Return the convolution of `x` (N, C, H, W) with stride 1 and padding 1. Both are channels-last."""
    (height, width), (row_count, column_count) = x.shape[2:], _get_grid_shape(x)
    output = x.new_empty(len(x), row_count, 4, column_count, 4, filters.shape[2])
    for tiles, output_tiles in zip(_iterate_tiles(x, INPUT_TRANSFORM), output.split(_get_chunk_size(x)), strict=True):
        products = torch.bmm(tiles, filters)
        if bias is not None:
            products[7] += bias  # the point (1, 1) has weight 1 in every output
        result = _transform_tiles(OUTPUT_TRANSFORM, products).view(4, 4, len(output_tiles), row_count, column_count, -1)
        output_tiles.copy_(result.permute(2, 3, 0, 4, 1, 5))
    return output.flatten(3, 4).flatten(1, 2)[:, :height, :width].contiguous().permute(0, 3, 1, 2)


def compute_weight_gradient(x: Tensor, output_gradient: Tensor) -> Tensor:
    """Return the gradient (K, C, 3, 3) of the weight, by the transposes of the output and filter transforms."""
    total = x.new_zeros(36, output_gradient.shape[1], x.shape[1])
    tiles = _iterate_tiles(output_gradient, OUTPUT_TRANSFORM.T), _iterate_tiles(x, INPUT_TRANSFORM)
    for gradient_tiles, input_tiles in zip(*tiles, strict=True):
        total.baddbmm_(gradient_tiles.mT, input_tiles)
    filters = torch.kron(FILTER_TRANSFORM, FILTER_TRANSFORM).T @ total.flatten(1)
    return filters.view(3, 3, *total.shape[1:]).permute(2, 3, 0, 1)


def _get_grid_shape(x: Tensor) -> tuple[int, int]:
    return math.ceil(x.shape[2] / 4), math.ceil(x.shape[3] / 4)


def _get_chunk_size(x: Tensor) -> int:
    return max(1, CHUNK_TILE_COUNT // math.prod(_get_grid_shape(x)))


def _iterate_tiles(x: Tensor, matrix: Tensor) -> Iterator[Tensor]:
    """Yield each chunk's tiles (36, tiles, C), transformed by `matrix` (6, side). A side of 6 makes them overlap."""
    side = matrix.shape[1]
    margin = (side - 4) // 2
    padding = (0, 0, margin, margin + -x.shape[3] % 4, margin, margin + -x.shape[2] % 4)
    for images in x.permute(0, 2, 3, 1).split(_get_chunk_size(x)):
        tiles = F.pad(images, padding).unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3)
        yield _transform_tiles(matrix, tiles).view(36, -1, x.shape[1])


def _transform_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Apply `matrix` (M, side) along both leading tile axes of `tiles`, giving (M, M, rest)."""
    count, side = matrix.shape
    rows = (matrix @ tiles.reshape(side, -1)).view(count, side, -1)
    return torch.bmm(matrix.expand(count, -1, -1), rows)
