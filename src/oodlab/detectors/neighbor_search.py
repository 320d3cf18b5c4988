import torch
from torch import Tensor

BLOCK_ROW_COUNT = 8192  # bank rows per matrix product, which bounds the memory


def find_top_inner_products(queries: Tensor, bank: Tensor, k: int) -> Tensor:
    """Return the largest inner products of `queries` (N, D) with `bank` (M, D), as (N, min(k, M)), descending."""
    candidates = [
        (queries @ block.T).topk(min(k, len(block)), sorted=False).values for block in bank.split(BLOCK_ROW_COUNT)
    ]
    return torch.cat(candidates, 1).topk(min(k, len(bank))).values
