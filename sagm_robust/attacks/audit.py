"""The default verdict."""

from dataclasses import dataclass

from sagm_robust.attacks.descent import PGD
from sagm_robust.attacks.sagm import SAGM
from sagm_robust.core.attack import Attack
from sagm_robust.core.errors import NoGradientsError
from sagm_robust.core.oracle import Oracle
from sagm_robust.core.result import Symptom


@dataclass(frozen=True, kw_only=True)
class Audit(Attack):
    """Gradient attacks where the model allows them, and SAGM where it does not."""

    access = "scores"

    effort: float = 1.0

    def search(self, oracle: Oracle) -> None:
        try:
            PGD(steps=max(5, int(50 * self.effort)), step_size=1, anneal=True).search(oracle)
        except NoGradientsError:
            oracle.note(oracle.rows, Symptom.NO_GRADIENTS)
            oracle.budget = min(oracle.budget, int(1000 * self.effort))
            SAGM().search(oracle)
