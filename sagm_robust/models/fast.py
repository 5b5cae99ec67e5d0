"""The fast path for built-in networks: a copy that takes its shortcut for good."""

import copy
from contextlib import suppress

import torch

from sagm_robust.core.scorer import Model
from sagm_robust.core.shortcut import shortcuts
from sagm_robust.models.classifier import Classifier


@torch.no_grad()
def fast(model: Model) -> Model:
    """A frozen, folded copy of a built-in model if it gives the same logits; else `model`."""
    if not isinstance(model, Classifier) or not model.architecture or not model.spec.shape:
        return model
    quick = copy.deepcopy(model).eval().requires_grad_(False)
    probe = torch.rand(2, *model.spec.shape, generator=torch.Generator().manual_seed(0))
    probe = probe.to(model.mean)
    with suppress(RuntimeError):  # the network may not take the size that the user asked for
        plain = quick(probe)
        for shortcut in shortcuts(quick, lambda: quick(probe)):
            if torch.allclose(shortcut.applied_to(quick)(probe), plain, rtol=1e-3, atol=1e-3):
                for parent, name, layer in shortcut.swaps:
                    setattr(parent, name, layer)
                return quick.eval()
    return model
