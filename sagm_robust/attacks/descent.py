"""PGD, and the attacks that are settings of it: FGM, FGSM, BIM and MI-FGSM."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

from torch import Tensor

from sagm_robust.attacks.families import Count, Positive, WhiteBox, loss_named
from sagm_robust.attacks.momentum import MomentumPGD
from sagm_robust.attacks.state import Iterate
from sagm_robust.core.attack import Strength
from sagm_robust.core.oracle import Loss, LpOracle


@dataclass(frozen=True, kw_only=True)
class Descent(WhiteBox):
    """Gradient descent on a loss, inside the ball.

    Args:
        steps: How many gradients to take.
        random_start: Start from a random point of the ball, not from the clean image.
        loss: "soft-margin", "margin", "cross-entropy" or "dlr". The soft margin has
            cross-entropy's gradient direction, but does not saturate on large logits.
    """

    steps: Count = 40
    random_start: bool = True
    loss: Literal["soft-margin", "margin", "cross-entropy", "dlr"] = "soft-margin"

    def search(self, oracle: LpOracle) -> None:
        rows = oracle.active()
        images = oracle.clean[rows]
        if self.random_start:
            images += oracle.threat.random_start(oracle.draws.uniform(rows, *images.shape[1:]))
        self.descend(oracle, images, rows, loss_named(oracle, self.loss))

    @abstractmethod
    def descend(self, oracle: LpOracle, images: Tensor, rows: Tensor, loss: Loss) -> None:
        """Descend `loss` from the `images` of those `rows`, until `oracle` has finished them."""


@dataclass(frozen=True, kw_only=True)
class PGD(Descent):
    """Projected gradient descent.

    Madry et al. 2018, "Towards Deep Learning Models Resistant to Adversarial Attacks",
    arXiv:1706.06083. `steps`, `random_start` and `loss` are as in `Descent`.

    Args:
        step_size: As a share of the radius. By default the steps together cover 2.5 radii.
        momentum: The decay of the sum of past gradients, each of L1 norm one.
        adaptive: Take the SAGM paper's magnitude-keeping step (Eq. 11), not the steepest one.
        anneal: Shrink the step to zero along a cosine.
    """

    step_size: Positive | None = None
    momentum: float = 0.0
    adaptive: bool = False
    anneal: bool = False

    @property
    def strength(self) -> Strength:
        if self.step_size and self.step_size * self.steps < 1:  # it cannot reach the ball's edge
            return Strength.WEAK
        return super().strength

    def descend(self, oracle: LpOracle, images: Tensor, rows: Tensor, loss: Loss) -> None:
        size = self.step_size or min(1, 2.5 / self.steps)
        pgd = MomentumPGD(self.steps, size, self.momentum, "l1", self.adaptive, self.anneal)
        pgd.attack(oracle, Iterate(rows, images), partial(oracle.ask_gradient, loss=loss))


@dataclass(frozen=True, kw_only=True)
class BIM(PGD):
    """The basic iterative method: `PGD` with 10 `steps` and no `random_start`.

    Kurakin et al. 2017, "Adversarial Examples in the Physical World", arXiv:1607.02533.
    """

    steps: Count = 10
    random_start: bool = False


@dataclass(frozen=True, kw_only=True)
class MIFGSM(BIM):
    """The momentum iterative method: `BIM` with a `momentum` of 1.

    Dong et al. 2018, "Boosting Adversarial Attacks with Momentum", arXiv:1710.06081.
    """

    momentum: float = 1.0


@dataclass(frozen=True, kw_only=True)
class FGM(BIM):
    """The fast gradient method: `BIM` with `steps` of 1, which covers the whole radius.

    It extends `FGSM` (Goodfellow et al. 2015) to L2.
    """

    steps: Count = 1


@dataclass(frozen=True, kw_only=True)
class FGSM(FGM):
    """The fast gradient sign method: `FGM`, and its arguments, under L∞.

    Goodfellow et al. 2015, "Explaining and Harnessing Adversarial Examples", arXiv:1412.6572.
    """

    norms: ClassVar[tuple[str, ...]] = ("linf",)
