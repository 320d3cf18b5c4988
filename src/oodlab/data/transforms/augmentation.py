"""Batched training augmentation, on the device of its input."""

import torch
from torch import Tensor
from torch.nn import functional as F

BORDER_MODES = {"black": "constant", "edge": "replicate"}


def crop_and_flip(pixels: Tensor, padding: int, flip: bool, border: str = "black") -> Tensor:
    """Pad `pixels` (N × C × H × W) in mode `border`, crop a random H × W window, and flip with probability 0.5."""
    if not (padding or flip):
        return pixels
    image_count, _, height, width = pixels.shape
    device = pixels.device
    top, left = torch.randint(2 * padding + 1, (2, image_count, 1), device=device)
    rows, columns = top + torch.arange(height, device=device), left + torch.arange(width, device=device)
    if flip:
        columns = torch.where(torch.rand(image_count, 1, device=device) < 0.5, columns.flip(1), columns)
    padded = F.pad(pixels, (padding,) * 4, BORDER_MODES[border]).permute(0, 2, 3, 1)
    image_indices = torch.arange(image_count, device=device)[:, None, None]
    return padded[image_indices, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
