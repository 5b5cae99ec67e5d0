"""The table of `benchmarks.features`."""

from itertools import product

from benchmarks.records import stored
from benchmarks.views import markdown

SIZES = (32, 32), (224, 10)
"""The side of the pictures, and how many there are."""
ROUTES = {"CLI": ("cli",), "Python": ("api", "callback")}


def table() -> str:
    found, columns = stored("features"), list(product(ROUTES, SIZES))

    def cell(feature: str, title: str, side: int) -> str:
        for route in ROUTES[title]:
            if entry := found.get(f"{feature}, {route}, {side}"):
                share = "" if entry["share"] is None else f" ({entry['share']:.0%})"
                return f"{entry['seconds']:.1f} s{share}"
        return "–"

    features = sorted({key.partition(",")[0] for key in found})
    header = [f"{title}, {side} px × {count}" for title, (side, count) in columns]
    rows = [[name, *(cell(name, title, size[0]) for title, size in columns)] for name in features]
    return markdown(["Feature", *header], rows)
