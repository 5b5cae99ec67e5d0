"""How alike two images look."""

import torch
from torch import Tensor
from torchmetrics.functional.image import structural_similarity_index_measure


def ssim(first: Tensor, second: Tensor) -> Tensor:
    """torchmetrics' SSIM for each pair; NaN where the images are under 6×6 pixels."""
    if first.ndim != 4 or min(first.shape[2:]) < 6 or not len(first):
        return first.new_full((len(first),), torch.nan)
    with torch.autocast(first.device.type, enabled=False):
        values = structural_similarity_index_measure(
            first.float(), second.float(), data_range=1.0, reduction="none"
        )
    assert isinstance(values, Tensor)
    return values.reshape(-1)
