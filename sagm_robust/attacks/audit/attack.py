"""The audit: decide which attacks each image needs."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from sagm_robust.attacks.audit import parameters
from sagm_robust.attacks.audit.black_box import BlackBox
from sagm_robust.attacks.audit.cascade import Cascade
from sagm_robust.attacks.audit.consistency import check_consistency
from sagm_robust.attacks.audit.routes import Route, find_routes, transfer_route
from sagm_robust.attacks.sagm.settings import Settings
from sagm_robust.core.access import Access
from sagm_robust.core.attack import Attack, Strength
from sagm_robust.core.ball import Threat
from sagm_robust.core.errors import InputError, NoGradientsError
from sagm_robust.core.eval_mode import eval_mode
from sagm_robust.core.oracle import Oracle
from sagm_robust.core.result import Symptom
from sagm_robust.core.scorer import Model


@dataclass(frozen=True, kw_only=True)
class Diagnosis(Attack):
    """The audit's first look alone: a few queries, which show in the result's `symptoms`."""

    access = Access.LABELS

    def search(self, oracle: Oracle) -> None:
        check_consistency(oracle)
        find_routes(oracle)


@dataclass(frozen=True, kw_only=True)
class Audit(Attack):
    """Gradient attacks and SAGM in turn, on the images that are left. See docs/audit.md.

    Like AutoAttack (Croce and Hein 2020, arXiv:2003.01690), it joins gradient attacks with a
    black-box one. Its checks follow Athalye et al. 2018, arXiv:1802.00420.

    Args:
        effort: The work grows about in proportion.
        prior: A model with gradients and the same classes, such as the PyTorch twin of an
            endpoint. Its gradients aim the attack, and calls to it do not count as queries.
    """

    access = Access.LABELS
    any_threat: ClassVar[bool] = True
    footprint: ClassVar[int] = 64

    effort: float = 1.0
    prior: Model | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.effort <= 1000:
            raise InputError(f"effort must be above 0 and at most 1000, not {self.effort}.")

    @property
    def uses(self) -> Access:
        return Access.GRADIENTS

    @property
    def strength(self) -> Strength:
        return Strength.ADAPTIVE if self.effort >= 1 else Strength.SHORT_ADAPTIVE

    def search(self, oracle: Oracle) -> None:
        check_consistency(oracle)
        if oracle.region.choices() is not None:  # trying them all needs no gradients
            parameters.by_queries(oracle, oracle.rows, self.effort)
            return
        routes = find_routes(oracle)
        doubtful = torch.ones_like(oracle.success)  # the rows that no gradients have settled
        for route in routes:
            doubtful[route.rows] = False
            doubtful[self._follow(oracle, route)] = True
        device = oracle.clean.device
        with nullcontext() if self.prior is None else eval_mode(self.prior, device, 0):
            if self.prior is not None:
                transfer = transfer_route(oracle, self.prior)
                with transfer.taken(oracle):
                    self._descend(oracle, transfer.rows)
            self._query(oracle, oracle.rows[doubtful])
        # A gradient that was of no use at one image casts no doubt once that image is broken.
        settled = oracle.success & (oracle.symptoms & int(Symptom.ZERO_GRADIENTS) > 0)
        for route in routes:
            settled[route.rows] = oracle.success[route.rows]
        oracle.symptoms[settled] &= ~int(Symptom.NO_GRADIENTS)

    def _follow(self, oracle: Oracle, route: Route) -> Tensor:
        """Attack along `route`, and give the rows that still call for queries alone."""
        with route.taken(oracle):
            if isinstance(oracle.threat, Threat):
                misled = Cascade(oracle, self.effort).run(route.rows, route.probe)
                queries = BlackBox(oracle, self.effort, Settings())
                queries.beside_gradients(misled if route.exact else route.rows)
            else:
                parameters.with_gradients(oracle, route.rows, self.effort, route.exact)
            left = route.rows[:0]
            if route.steers:
                # Where the layer is fooled and the model is not, something after it decides.
                left = oracle.active(among=route.rows[oracle.margins[route.rows] < 0])
                oracle.note(left, Symptom.NO_GRADIENTS)
        if route.steers and oracle.access == Access.GRADIENTS:
            with suppress(NoGradientsError):  # in case the layer was not the one that decides
                self._descend(oracle, route.rows)
        return left

    def _descend(self, oracle: Oracle, rows: Tensor) -> None:
        if isinstance(oracle.threat, Threat):
            Cascade(oracle, self.effort).descend(rows)
        else:
            parameters.by_gradients(oracle, rows, self.effort)

    def _query(self, oracle: Oracle, rows: Tensor) -> None:
        if isinstance(oracle.threat, Threat):
            BlackBox(oracle, self.effort, Settings(prior=self.prior)).run(rows)
        else:
            parameters.by_queries(oracle, rows, self.effort)
