"""A fixed first layer that cuts pixels at two levels, for hardening on black-and-white images.

Hardening under a large L∞ radius learns such filters by itself (Madry et al. 2018), but loses some
of LeNet5's six on the way. The levels were checked on MNIST's validation images, at 0.3.
"""

import torch
from torch import nn

from sagm_robust.core.ball import Threat
from sagm_robust.training.builtin import black_and_white
from sagm_robust.training.defaults import threats_of
from sagm_robust.training.recipe import Recipe
from sagm_robust.training.start import Start

_RADII = 0.2, 0.35  # below them grey levels still count, and above them the two cuts would meet
_BLACK, _WHITE = 1.2, 1.27  # how many radii from each end the cuts lie
_TAPS = (1, 1), (2, 3), (3, 2)  # three offsets, so that pooling loses less


def fix_thresholds(start: Start, recipe: Recipe) -> None:
    """Set and freeze the first layer of `start`, if `recipe` hardens a new LeNet5 that suits it."""
    model, (threat, *others) = start.model, threats_of(recipe, start.train)
    usual = recipe.edition >= 4 and recipe.adv and not (recipe.attacks or recipe.certify or others)
    if not usual or start.trained or model.architecture != "lenet5" or start.train.shape[0] != 1:
        return
    wide = isinstance(threat, Threat) and threat.norm == "linf"
    if not (wide and _RADII[0] <= threat.radius <= _RADII[1] and black_and_white(start.train)):
        return
    layer = next(each for each in model.modules() if isinstance(each, nn.Conv2d))
    layer.requires_grad_(False)
    layer.weight.zero_()
    for pair, (down, across) in enumerate(_TAPS):
        layer.weight[2 * pair : 2 * pair + 2, 0, down, across] = 1
    cuts = torch.tensor([_BLACK * threat.radius, 1 - _WHITE * threat.radius] * len(_TAPS))
    assert layer.bias is not None
    layer.bias.copy_((model.mean.flatten() - cuts) / model.std.flatten())
