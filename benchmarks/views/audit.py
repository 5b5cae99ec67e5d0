"""The table and figures of `benchmarks.audit`."""

from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.records import entries
from benchmarks.views import markdown, span, time_ratio


class Row(NamedTuple):
    key: str
    left: tuple[int, int]
    """Images left robust by the audit, and by AutoAttack."""
    alone: tuple[int, int]
    """Images that only the audit broke, and only AutoAttack."""
    passes: float
    seconds: tuple[float, float]
    time: float | None


def rows() -> list[Row]:
    found, peers = [], entries("autoattack")
    for key, entry in sorted(entries("audit").items()):
        ours, peer = entry.values, peers[key].values
        pairs = list(zip(ours["robust"], peer["robust"], strict=True))
        left = sum(ours["robust"]), sum(peer["robust"])
        alone = pairs.count((0, 1)), pairs.count((1, 0))
        cost = peer["passes"] / ours["passes"], (ours["seconds"], peer["seconds"])
        name = key.replace(",", " (as a user's),", 1) if ours["own"] else key
        found.append(Row(name, left, alone, *cost, time_ratio(peers[key], entry)))
    return found


def table() -> str:
    header = ["Model, threat, images", "Left robust, audit / AutoAttack", "Broken by it alone"]
    cells = [
        [
            row.key,
            "{} / {}".format(*row.left),
            "{} / {}".format(*row.alone),
            f"{row.passes:.1f}×",
            "{:.1f} s / {:.1f} s".format(*row.seconds) if row.time else "on two machines",
            f"{row.time:.1f}×" if row.time else "–",
        ]
        for row in rows()
    ]
    return markdown([*header, "Fewer passes", "Time", "Faster"], cells)


def verdict() -> str:
    worse = sum(row.left[0] > row.left[1] for row in rows())
    return f"{len(rows()) - worse} of {len(rows())} runs"


def gain(measure: str) -> str:
    """The saving in `passes` or `time`: its geometric mean over every row, and its range."""
    ratios = [ratio for row in rows() if (ratio := getattr(row, measure))]
    return f"{geometric_mean(ratios):.0f}× ({span(ratios, '{:.0f}'.format)})"
