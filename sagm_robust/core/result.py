"""What an attack found: one row per image."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import IntFlag

import torch
from torch import Tensor


class Symptom(IntFlag):
    """Signs that a model is harder to judge than it looks. They combine as bits."""

    NAN_ANSWERS = 1
    """The model returned NaN, which counts as a wrong answer."""
    NO_GRADIENTS = 2
    """The model gives no usable gradients, so the figure is a black-box one."""
    ZERO_GRADIENTS = 4
    """The input gradient was all zero: a step such as rounding hides it."""
    NAN_GRADIENTS = 8
    """The input gradient held NaN or infinity."""
    SATURATED = 16
    """The logits are so large that softmax rounds to 0 and 1."""
    RANDOM_ANSWERS = 32
    """The same image got different scores on two passes."""
    BLACK_BOX_WON = 64
    """Queries broke an image that gradients had not."""
    STILL_IMPROVING = 128
    """The image held, but the attack was still gaining when it stopped."""
    LABELS_ONLY = 256
    """The answers are labels, or scores that are one-hot."""
    TOP_SCORES = 512
    """Only the highest few scores are shown."""
    ROUNDED_SCORES = 1024
    """The scores have few digits: a few decimal places, 8 bits, or half precision."""
    ALTERED_SCORES = 2048
    """The scores are not those of the model's last layer, though their winner is."""
    MISLEADING_SCORES = 4096
    """Labels alone broke an image that scores had left far from breaking."""
    ROUGH_GRADIENTS = 8192
    """The scores jump where the gradient says that they should barely move."""
    BATCH_DEPENDENT = 16384
    """An image's scores depend on the other images in its batch."""


@dataclass(frozen=True)
class Result:
    """Tensors with one row per image, on the images' device."""

    images: Tensor
    """The best example found inside the threat; the clean image if that already met the goal."""
    parameters: Tensor
    """What the threat renders `images` from. For an Lp ball, the images themselves."""
    success: Tensor
    """Whether the model's answer to `images` meets the goal."""
    queries: Tensor
    """Images that the model saw for this row, the clean one included."""
    gradients: Tensor
    """Backward passes for this row."""
    found_at: Tensor
    """The query count at the first success, or 0 without one."""
    predictions: Tensor
    """The model's class for `images`, or -1 if it returned NaN."""
    clean_predictions: Tensor
    """The model's class for the clean image."""
    targets: Tensor
    """The class aimed at, or -1 in an untargeted run."""
    margins: Tensor
    """The lead in logits that was left at `images`."""
    clean_margins: Tensor
    """The lead at the clean image."""
    distances: Tensor
    """The threat's distance to the nearest success seen; infinite without one.

    Minimal-distance attacks look beyond the radius, so this may exceed it.
    """
    symptoms: Tensor
    """`Symptom` bits."""
    exhausted: Tensor
    """Whether the query budget ran out before a success."""

    def __getitem__(self, rows: Tensor) -> "Result":
        return Result(*(column[rows] for column in vars(self).values()))

    @classmethod
    def concatenate(cls, parts: Sequence["Result"]) -> "Result":
        """The rows of all `parts`, in order."""
        if len(parts) == 1:
            return parts[0]
        return cls(*(torch.cat([getattr(p, field.name) for p in parts]) for field in fields(cls)))

    @classmethod
    def empty(cls, images: Tensor) -> "Result":
        """The result for `images`, a batch with no rows."""
        counts, sizes = images.new_zeros(0, dtype=torch.long), images.new_zeros(0)
        columns = {field.name: counts for field in fields(cls)}
        columns |= {"images": images, "parameters": images, "margins": sizes, "distances": sizes}
        columns |= {"clean_margins": sizes}
        return cls(**columns | {"success": counts.bool(), "exhausted": counts.bool()})
