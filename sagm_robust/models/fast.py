"""The fast path for built-in networks: BatchNorm folded into the convolutions."""

import copy
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from sagm_robust.core.scorer import Model
from sagm_robust.models.classifier import Classifier


@torch.no_grad()
def fast(model: Model) -> Model:
    """A frozen, folded copy of a built-in model if it gives the same logits; else `model`."""
    if not isinstance(model, Classifier) or not model.architecture or not model.spec.shape:
        return model
    plain = copy.deepcopy(model).eval()
    folded = copy.deepcopy(plain)
    for parent in list(folded.modules()):
        # In every built-in network, a BatchNorm is registered right after its convolution.
        for (name, first), (next_name, second) in pairwise(list(parent.named_children())):
            if isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d):
                setattr(parent, name, fuse_conv_bn_eval(first, second))
                setattr(parent, next_name, nn.Identity())
    folded.network.to(memory_format=torch.channels_last)
    probe = torch.rand(2, *model.spec.shape, generator=torch.Generator().manual_seed(0))
    probe = probe.to(model.mean.device)
    same = torch.allclose(folded(probe), plain(probe), rtol=1e-3, atol=1e-3)
    return folded.eval().requires_grad_(False) if same else model
