"""Training losses.

Each takes the `model`, the `clean` batch, its `perturbed` copy and the `labels`. They come from:

- Madry et al. 2018, "Towards Deep Learning Models Resistant to Adversarial Attacks".
- GCE: Zhang and Sabuncu 2018, "Generalized Cross Entropy Loss for Training Deep Neural Networks
  with Noisy Labels".
- TRADES: Zhang et al. 2019, "Theoretically Principled Trade-off between Robustness and Accuracy".
- MART: Wang et al. 2020, "Improving Adversarial Robustness Requires Revisiting Misclassified
  Examples".
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from sagm_robust.core.scorer import Model

_AUXILIARY_WEIGHT = 0.3  # as in GoogLeNet's paper
_TRADES_WEIGHT = 5.0
_MART_WEIGHT = 5.0


def cross_entropy(model: Model, clean: Tensor, perturbed: Tensor, labels: Tensor) -> Tensor:
    """Madry et al.: `model`'s cross-entropy on `perturbed` against `labels`. `clean` is unused."""
    logits, auxiliary = _outputs(model, perturbed, labels)
    return F.cross_entropy(logits, labels) + auxiliary


def gce(
    model: Model, clean: Tensor, perturbed: Tensor, labels: Tensor, power: float = 0.3
) -> Tensor:
    """Generalised cross-entropy of `model` on `perturbed` against `labels`. `clean` is unused.

    It is bounded, so images that the network cannot defend take less from those that it can.
    A `power` near 0 is cross-entropy, and a higher one gives up on them sooner. The two that are
    offered were tuned with `alexnet`, on CIFAR-10's validation images.
    """
    logits, auxiliary = _outputs(model, perturbed, labels)
    losses = F.cross_entropy(logits, labels, reduction="none")
    return -(-power * losses).expm1().mean() / power + auxiliary


def trades(model: Model, clean: Tensor, perturbed: Tensor, labels: Tensor) -> Tensor:
    """TRADES: `model`'s loss on `clean` against `labels`, plus its KL divergence on `perturbed`."""
    natural, attacked, auxiliary = _pair(model, clean, perturbed, labels)
    divergence = _divergence(natural, attacked).mean()
    return F.nll_loss(natural, labels) + _TRADES_WEIGHT * divergence + auxiliary


def mart(model: Model, clean: Tensor, perturbed: Tensor, labels: Tensor) -> Tensor:
    """MART: `model`'s boosted cross-entropy on `perturbed` against `labels`, plus a KL divergence.

    The divergence weighs more where the `clean` image is nearly misclassified.
    """
    natural, attacked, auxiliary = _pair(model, clean, perturbed, labels)
    rival = attacked.exp().scatter(1, labels[:, None], 0).amax(1)
    boosted = F.nll_loss(attacked, labels) - (1.0001 - rival).log().mean()
    doubt = 1 - natural.gather(1, labels[:, None])[:, 0].exp()
    return boosted + _MART_WEIGHT * (doubt * _divergence(natural, attacked)).mean() + auxiliary


def _outputs(model: Model, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | float]:
    """The logits, and the loss of any auxiliary outputs."""
    output = model(images)
    logits, *others = output if isinstance(output, tuple) else (output,)
    losses = sum(F.cross_entropy(other.float(), labels) for other in others)
    return logits.float(), _AUXILIARY_WEIGHT * losses


def _pair(
    model: Model, clean: Tensor, perturbed: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor, Tensor | float]:
    """Log-probabilities of both batches from one pass, so BatchNorm cannot tell them apart."""
    logits, auxiliary = _outputs(model, torch.cat([clean, perturbed]), labels.repeat(2))
    natural, attacked = logits.log_softmax(1).chunk(2)
    return natural, attacked, auxiliary


def _divergence(natural: Tensor, attacked: Tensor) -> Tensor:
    return (natural.exp() * (natural - attacked)).sum(1)


OBJECTIVES: dict[str, Callable[[Model, Tensor, Tensor, Tensor], Tensor]] = {
    "cross-entropy": cross_entropy,
    "gce": gce,
    "gce-0.6": partial(gce, power=0.6),
    "trades": trades,
    "mart": mart,
}
