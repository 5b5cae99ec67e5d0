"""How sure a share is, and whether two paired shares differ. Intervals are at 95%."""

import math
from statistics import NormalDist

_Z = NormalDist().inv_cdf(0.975)


def wilson(hits: int, count: int) -> tuple[float, float]:
    """Wilson's score interval, which stays honest at 0% and 100%."""
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return (centre - half if hits else 0.0), (centre + half if hits < count else 1.0)


def mcnemar(gained: int, lost: int) -> float:
    """The exact two-sided p-value that gains and losses are equally likely."""
    count = gained + lost
    whole = math.lgamma(count + 1) - count * math.log(2)
    tail = sum(
        math.exp(whole - math.lgamma(k + 1) - math.lgamma(count - k + 1))
        for k in range(min(gained, lost) + 1)
    )
    return min(1.0, 2 * tail)


def paired_interval(gained: int, lost: int, count: int) -> tuple[float, float]:
    """Agresti and Min's interval for the change in a share, measured on the same images."""
    change = (gained - lost) / (count + 2)
    half = _Z * math.sqrt(gained + lost + 1 - (gained - lost) * change) / (count + 2)
    return max(-1.0, change - half), min(1.0, change + half)
