"""The default black-box attack."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import ClassVar

from sagm_robust.attacks.families import BlackBox
from sagm_robust.attacks.sagm.search import Search
from sagm_robust.core.borrow import borrowed
from sagm_robust.core.errors import InputError, require_positive
from sagm_robust.core.oracle import Oracle
from sagm_robust.core.scorer import Model


@dataclass(frozen=True, kw_only=True)
class SAGM(BlackBox):
    """Self-adaptive differential evolution, screened by a simulated gradient. See docs/sagm.md."""

    footprint: ClassVar[int] = 32

    prior: Model | None = field(default=None, repr=False, compare=False)
    """A model with gradients and the same classes. Calls to it do not count as queries."""
    minimal: bool = False
    """Spend the whole budget on shrinking the perturbation (Eq. 2)."""
    population: int = 8
    """The most trials bred for one query."""
    momentum: float = 1.0
    """The share of the simulated gradient that one query hands on to the next."""
    adapt_rates: bool = True
    """Whether F and CR follow each image's gains."""
    adapt_prior: bool = True
    """Whether each image learns which frequencies the model responds to."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(population=self.population)
        if not 0 <= self.momentum <= 1:
            raise InputError(f"momentum must lie between 0 and 1, not {self.momentum}.")

    @property
    def minimises(self) -> bool:
        return self.minimal

    def search(self, oracle: Oracle) -> None:
        device = oracle.clean.device
        with nullcontext() if self.prior is None else borrowed(self.prior, device, 0):
            search = Search(
                oracle,
                oracle.active(),
                oracle.draws,
                population=self.population,
                momentum=self.momentum,
                adapt_rates=self.adapt_rates,
                adapt_prior=self.adapt_prior,
                prior=self.prior,
            )
            search.advance(self.queries)
