"""Finds out whether a network can train channels-last and in bfloat16, which are quicker."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

import torch
from torch import Tensor

from sagm_robust.core.eval_mode import eval_mode
from sagm_robust.core.scorer import Scorer
from sagm_robust.models.classifier import Classifier

FULL: Final = "32-true"
MIXED: Final = "bf16-mixed"
_TOLERANCE = 0.1  # of the size of the logits; rounding alone moves them far less


def channels_last(images: Tensor) -> Tensor:
    """`images` with each pixel's channels side by side. Convolutions pass that layout on."""
    return images.contiguous(memory_format=torch.channels_last)


@contextmanager
def without_denormals() -> Iterator[None]:
    """Round tiny floats to zero. A dead unit's momentum decays to them, and CPUs are slow there."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def tolerates(model: Classifier, images: Tensor, *, layout: bool, bfloat16: bool) -> bool:
    """Whether `model` still trains, and gives the same logits. It is left as it was.

    Args:
        model: The classifier, on the CPU.
        images: A few of its training images.
        layout: Whether they are given channels-last.
        bfloat16: Whether it runs under autocast.
    """

    def outputs(batch: Tensor) -> object:
        return getattr(answer := model(batch), "logits", answer)

    try:
        with eval_mode(model, images.device, 0):
            scorer = Scorer(outputs)
            plain, given = scorer(images), channels_last(images) if layout else images
            if bfloat16 and plain.logsumexp(1).abs().max() < 1e-3:
                return False  # it gives probabilities, and bfloat16 rounds 0.999 to 1
            with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
                quick = scorer(given)
                model.train()  # which may run other layers
                with torch.enable_grad():
                    logits = scorer(given := given.clone().requires_grad_())
                    (gradient,) = torch.autograd.grad(logits[:, -1].sum(), given)
    except Exception:  # `view` refuses the layout, NumPy the type, and users' code raises anything
        return False
    return bool(gradient.isfinite().all() and (quick - plain).norm() <= _TOLERANCE * plain.norm())
