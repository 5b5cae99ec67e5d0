"""What steers SAGM's search, whether it runs as an attack or inside the audit."""

from dataclasses import dataclass, field

from sagm_robust.core.scorer import Model


@dataclass(frozen=True, kw_only=True)
class Settings:
    prior: Model | None = field(default=None, repr=False, compare=False)
    """A model with gradients and the same classes. Calls to it do not count as queries."""
    population: int = 4
    """The trials bred for each query."""
    momentum: float = 1.0
    """The share of the simulated gradient that one generation hands on to the next."""
    adapt_rates: bool = True
    """Whether F and CR follow each image's gains."""
    adapt_prior: bool = True
    """Whether each image learns which frequencies the model responds to."""
