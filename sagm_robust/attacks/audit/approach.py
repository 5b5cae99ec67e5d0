"""An attack that comes from outside the ball.

A network that ignores small changes to a pixel has no gradient there, so PGD inside the ball
never learns which few pixels are worth a large change, or where a plateau ends.
Descent that starts far out does.

The radius adapts as in DDN: Rony et al. 2019, "Decoupling Direction and Norm for Efficient
Gradient-Based L2 Adversarial Attacks and Defenses", arXiv:1811.09600. The constants were tuned on
validation images of MNIST, against networks hardened in L∞.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sagm_robust.attacks.momentum import cosine
from sagm_robust.attacks.state import MomentumIterate
from sagm_robust.core.norms import per_image, unit
from sagm_robust.core.oracle import Loss, LpOracle

_FURTHEST = {"l2": 8, "linf": 4}  # in radii
_CLOSE = 1.4  # in radii
_DECEPTIVE = 0.8  # of the distance at which the margin would run out, if it went on falling evenly
_SPREAD = 4  # a new start may gain this many times the spread of those so far


@dataclass
class _State(MomentumIterate):
    """A descent's `clean` image, its ball's `radii`, and the `nearest` wrong answer's distance."""

    clean: Tensor
    radii: Tensor
    nearest: Tensor


def approach(oracle: LpOracle, rows: Tensor, noise: Tensor, steps: int, loss: Loss) -> Tensor:
    """Descend in a ball that shrinks after each wrong answer, down to the threat's own.

    Args:
        oracle: The model and the threat.
        rows: The images to attack.
        noise: (rows, starts, ...) The directions in which they start.
        steps: How many gradients to take.
        loss: What to descend.

    Returns:
        The distance of the nearest wrong answer, in radii, for every start of every row of the
        batch. It is infinite where there is none, or the row has finished.
    """
    threat, furthest = oracle.threat, _FURTHEST[oracle.threat.norm] * oracle.threat.eps
    starts = noise.shape[1]
    clean = oracle.clean[rows := rows.repeat_interleave(starts)]
    first = clean + furthest * threat.steepest(noise.flatten(0, 1))
    radii = clean.new_full((len(rows),), furthest)
    state = _State(rows, first, torch.zeros_like(first), clean, radii, radii * torch.inf)
    for step in state.while_active(oracle, range(steps), starts):
        answer, gradient = oracle.ask_gradient(state.images, state.rows, loss, beyond=True)
        progress, clean, last = step / steps, state.clean, state.radii
        pace, distances = cosine(progress, 0.3, 0.06), threat.distance(answer.images, clean)
        state.nearest = state.nearest.minimum(distances).where(answer.success, state.nearest)
        smaller, larger = last.minimum(distances) * (1 - pace), last * (1 + pace / 3)
        state.radii = smaller.where(answer.success, larger).clamp_(threat.eps, furthest)
        state.velocity.mul_(0.5).add_(unit(oracle.region.movable(gradient, answer.images), "l2"))
        stride = per_image(state.radii * -cosine(progress, 0.5, 0.05), clean)
        moved = answer.images.addcmul(stride, threat.steepest(state.velocity)).clamp_(0, 1)
        # A hair inside, so that rounding cannot put a success outside the threat.
        state.images = threat.shrink(moved.sub_(clean), state.radii * 0.9999).add_(clean)
    nearest = clean.new_full((len(oracle.rows), starts), torch.inf)
    if state.drop_finished(oracle, starts):
        oracle.ask(state.images, state.rows)
        nearest[state.rows[::starts]] = state.nearest.view(-1, starts) / threat.eps
    return nearest


def approach_often(once: Callable[..., Tensor], rows: Tensor, shares: Tensor) -> Tensor:
    """Approach `rows`. Where that ends close, come again, and on unless the model is smooth.

    Args:
        once: Runs `approach` on some rows, with a name for its noise and a number of `starts`.
        rows: The images to attack.
        shares: The share of each clean margin that descent inside the ball has left.

    Returns:
        For every row of the batch, whether a wrong answer lay much nearer than `shares` suggest.
    """
    reached = once(rows, "approach")
    deceptive = reached[:, 0] * (1 - shares) < _DECEPTIVE
    rows = rows[reached[rows, 0] < _CLOSE]
    again = once(rows, "approach again", starts=2)
    nearest, furthest = torch.cat([reached, again], 1).aminmax(dim=1)
    varied = nearest - 1 < _SPREAD * (furthest - nearest)
    once(rows[(deceptive | varied)[rows]], "approach further", starts=4)
    return deceptive
