"""The tables and the plot of `benchmarks.queries`."""

import math
from collections.abc import Iterator
from typing import Any

from matplotlib.figure import Figure

from benchmarks.common import RESULTS, stored, table

DEFAULT = "square 0.8"
STOPS = sorted({round(2000 ** (step / 40)) for step in range(41)})

Entry = dict[str, dict[str, Any]]
Rows = Iterator[list[str]]


def _peers(entry: Entry) -> Rows:
    ours = entry["sagm"]
    peers = [n for n, f in entry.items() if "sagm" not in n and f["seeds"] == ours["seeds"]]
    if best := min(peers, key=lambda name: entry[name]["mean"], default=None):
        size, gain = f"{ours['images']} × {ours['seeds']}", entry[best]["mean"] / ours["mean"]
        yield [size, _cost(ours), best, _cost(entry[best]), f"**{gain:.2f}×**"]


def _time(entry: Entry) -> Rows:
    if DEFAULT in entry:
        ours, theirs = entry["sagm"]["seconds"], entry[DEFAULT]["seconds"]
        yield [f"{ours:.3g} s", f"{theirs:.3g} s", f"{ours / theirs:.2f}"]


def _variants(entry: Entry) -> Rows:
    for name, found in entry.items():
        if name.startswith("sagm, "):
            yield [name[6:], f"{found['mean']:.1f}", f"{entry['sagm']['mean']:.1f}"]


def _cost(found: dict[str, Any]) -> str:
    return f"{found['mean']:.1f} / {found['median']:.0f} / {found['success']:.1%}"


VIEWS = {
    "peers": (
        _peers,
        ["Images × seeds", "SAGM: mean / median / success", "Best peer", "Its figures", "Fewer"],
    ),
    "time": (_time, ["SAGM", "Square at its defaults", "Share"]),
    "variants": (_variants, ["Variant", "Mean queries", "Plain SAGM"]),
}


def report(view: str) -> str:
    cells, header = VIEWS[view]
    entries = ((key, entry) for key, entry in stored("queries").items() if "sagm" in entry)
    return table(["Target", *header], [[key, *row] for key, e in entries for row in cells(e)])


def plot() -> None:
    entries = stored("queries")
    figure = Figure((10, 2.6 * math.ceil(len(entries) / 3)), layout="constrained")
    for place, (key, entry) in enumerate(entries.items(), 1):
        axes = figure.add_subplot(math.ceil(len(entries) / 3), 3, place)
        for name, found in entry.items():
            if not name.startswith("sagm, ") or "prior" in name:
                axes.plot(STOPS, found["curve"], label=name, lw=2.5 if name == "sagm" else 1)
        axes.set(xscale="log", xlabel="queries", ylabel="success", ylim=(0, 1.02))
        axes.set_title(key, fontsize=9)
        axes.legend(fontsize=6)
    figure.savefig(RESULTS / "queries.png", dpi=90)
