"""The records of a comparison, as compare.json holds them."""

from pydantic import BaseModel, Field

from sagm_robust.evaluation.change import (
    Change,
    LineChange,
)
from sagm_robust.evaluation.gate import require_no_worse
from sagm_robust.evaluation.manifest import Check, Provenance, Record, ThreatSetting
from sagm_robust.evaluation.statistics import Interval
from sagm_robust.evaluation.verdict import Verdict


class ClassChange(BaseModel, frozen=True):
    """One class's accuracies in two runs.

    The class has that `name` and so many `images`. `clean_before`, `clean_after`, `robust_before`
    and `robust_after` are shares of them.
    """

    name: str = Field(serialization_alias="class")
    images: int
    clean_before: float
    clean_after: float
    robust_before: float
    robust_after: float
    robust_interval: Interval
    """Of `robust_after`."""


class Entry(BaseModel, frozen=True):
    """One run, against the baseline.

    `name` and the digest `weights` are its model's. `clean`, `robust`, `everyday` and each of
    `by_threat` and `profile` are changes from the baseline.
    """

    name: str
    position: int
    """Its place in the order that the runs were given in; 0 is the baseline."""
    weights: str | None
    verdict: Verdict
    """The run's own."""
    clean: Change
    robust: Change
    """Under all threats together."""
    certified: Change | None = None
    """In the share that is proved, if both runs have one."""
    smoothed: Change | None = None
    """In the share that smoothing certifies, likewise."""
    by_threat: list[Change]
    everyday: Change | None
    """In the mean over all everyday changes, if both runs have it."""
    profile: list[LineChange]
    """Each threat, and then each kind of everyday change."""
    fallen: list[str]
    """The rare classes that clearly lost more than half of their clean or robust accuracy."""


class Comparison(Record, frozen=True):
    """The contents of compare.json. `after` is the most robust of the runs after the baseline.

    Args:
        provenance: How this record came to be.
        verdict: On the change in robust accuracy.
        images: How many each run judged.
        before: The name of the baseline's model.
        threats: All the threats, in the order of `by_threat`.
        clean, robust, by_threat, everyday, by_class: The changes from `before` to `after`.
        certified, smoothed: Those in what bounds and smoothing prove, if both runs have them.
        profile: The same for each threat and kind of everyday change, weakest afterwards first.
        broken: The images that withstand the attacks only before the change.
    """

    provenance: Provenance
    verdict: Verdict
    images: int
    before: str
    after: str
    threat: ThreatSetting
    """The threat that leaves `after` the fewest images."""
    threats: list[ThreatSetting]
    clean: Change
    robust: Change
    certified: Change | None = None
    smoothed: Change | None = None
    by_threat: list[Change]
    everyday: Change | None
    profile: list[LineChange]
    by_class: list[ClassChange]
    ranking: list[Entry]
    """All runs, most robust first. Those with an open doubt come after those without."""
    checks: list[Check]
    """Both runs' checks. A weak verdict on one side can fake a gain or a loss."""
    fixed: list[str]
    """The images that withstand the attacks only after the change."""
    broken: list[str]

    def require_no_worse(self) -> None:
        """Pass only if no run has clearly lower clean, robust or certified accuracy than the first.

        Raises:
            GateFailedError: One has, under all threats together or under any one, or has lost
                most of a rare class.
            GateUndecidedError: A doubt about one, or too few images, could hide a loss.
        """
        require_no_worse(self)
