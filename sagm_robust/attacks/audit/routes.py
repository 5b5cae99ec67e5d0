"""Finds, for each image, where usable gradients come from, and names what stood in the way."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from sagm_robust.attacks.audit.consistency import average_answers
from sagm_robust.attacks.audit.last_layer import LastLayer
from sagm_robust.attacks.state import Iterate
from sagm_robust.core.access import Access
from sagm_robust.core.errors import InputError, NoGradientsError
from sagm_robust.core.norms import norm_of
from sagm_robust.core.oracle import Loss, Oracle
from sagm_robust.core.patch import Patch
from sagm_robust.core.result import Symptom
from sagm_robust.core.scorer import GradientSource, Model, Scorer, differ

_SATURATED = 100  # a lead in logits past which float32 probabilities are exactly 0 and 1
_HALF_PRECISION = 0.02  # of the largest logit: a layer's jitter below this is not randomness


@dataclass
class Probe(Iterate):
    """A random point for each row, with the `gradient` of the soft margin there."""

    gradient: Tensor


@dataclass(frozen=True)
class Route:
    """A way to gradients for some images.

    Args:
        rows: The images.
        source: Where the gradients come from, if not from the model's own scores.
        steers: Whether the source's margins are a better guide than the model's.
        exact: Whether they are the gradients of the model's own network.
        probe: The first gradient along it, if one was taken.
    """

    rows: Tensor
    source: GradientSource | None = None
    steers: bool = False
    exact: bool = True
    probe: Probe | None = None

    def taken(self, oracle: Oracle) -> AbstractContextManager[None]:
        """A block in which `oracle` uses this route."""
        if self.source and self.steers:
            return oracle.steered_by(self.source)
        return oracle.gradients_from(self.source)


def find_routes(oracle: Oracle) -> list[Route]:
    """Routes through the model for the active rows of `oracle`. Some rows may have none."""
    oracle.note(oracle.rows[oracle.margins > _SATURATED], Symptom.SATURATED)
    if oracle.limit < Access.GRADIENTS:
        return []
    routes = list(_routes(oracle))
    for route in routes:
        if route.steers and oracle.eot_samples == 1 and _is_random(oracle, route):
            average_answers(oracle)  # labels hid it
            return list(_routes(oracle))
    return routes


def transfer_route(oracle: Oracle, prior: Model) -> Route:
    """The gradients of `prior`, for the rows that `oracle` has left."""
    scorer = Scorer(prior)
    try:
        fits = oracle.accepts(scorer(oracle.clean, oracle.goal.labels, oracle.batch_size).shape[1])
    except (InputError, RuntimeError):
        fits = False
    if not fits:
        raise InputError("The prior must take the same images, and have the same classes.")

    def source(images: Tensor) -> tuple[Tensor, None]:
        return oracle.scorer.thresholded(scorer(images)), None

    coarse = bool(oracle.scorer.symptoms) or oracle.limit < Access.SCORES
    return Route(oracle.active(), source, steers=coarse, exact=False)


def soft_margin(oracle: Oracle) -> Loss:
    """The loss that leads toward any class that meets the goal of `oracle`."""
    return lambda logits, rows: oracle.goal[rows].soft_margin(logits)


def _routes(oracle: Oracle) -> Iterator[Route]:
    rows, loops = oracle.active(), False
    for bpda in False, True:
        if not len(rows := oracle.active(among=rows)):
            return
        layer = LastLayer(oracle.scorer, bpda=bpda, singly=loops)
        probe = _probe(oracle, rows, layer)
        usable = norm_of(probe.gradient, "linf") > 0
        found, rows, loops = rows[usable], rows[~usable], layer.loops and not usable.any()
        if not len(found):
            continue
        if layer.approximated:
            oracle.note(found, Symptom.ZERO_GRADIENTS)
        if layer.differs and not oracle.scorer.symptoms:
            oracle.note(found, Symptom.SATURATED if layer.saturated else Symptom.ALTERED_SCORES)
        if layer.columns:
            oracle.accepts(layer.columns)
        source = layer if bpda or layer.columns else None
        yield Route(found, source, layer.differs, not layer.approximated, probe[usable])
    oracle.note(rows, Symptom.NO_GRADIENTS)


def _probe(oracle: Oracle, rows: Tensor, source: GradientSource) -> Probe:
    """The gradients of `source` for `rows`, which are zero if it has none."""
    noise = oracle.draws.fork("sound").uniform(rows, *oracle.best.shape[1:])
    points = oracle.region.sample(noise.to(oracle.clean), rows)
    whole = isinstance(oracle.threat, Patch)  # which may lie where the model does not look
    try:
        with oracle.gradients_from(source):
            _, gradient = oracle.ask_gradient(points, rows, soft_margin(oracle), by_pixels=whole)
    except NoGradientsError:
        gradient = torch.zeros_like(points)
    return Probe(rows, points, gradient)


def _is_random(oracle: Oracle, route: Route) -> bool:
    rows = oracle.active(3, among=route.rows)
    if not len(rows):
        return False
    with route.taken(oracle):
        if not len(rows := oracle.active(among=rows)):
            return bool(oracle.success[route.rows].all())
        again = oracle.ask(oracle.region.origin[rows], rows).logits
        return differ(oracle.clean_logits[rows], again, _HALF_PRECISION)
