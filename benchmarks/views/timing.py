"""The table of `benchmarks.timing`."""

from benchmarks.records import stored
from benchmarks.views import markdown, tabulated

COLUMNS = {
    "startup": ("Command", {"Time": "{seconds:.2f} s"}),
    "commands": ("Command", {"Time": "{seconds:.0f} s", "In the model": "{share:.0%}"}),
    "earlier": (
        "Model",
        {
            "0.1.0": "{before:.0f} s",
            "Now": "{seconds:.0f} s",
            "Share": "{ratio:.2f}",
            "In the model": "{share:.0%}",
            "Robust, 0.1.0 / now": "{robust_before:.1%} / {robust:.1%}",
        },
    ),
    "compile": ("Audit of alexnet-adv, 100 images", {"Time": "{seconds:.0f} s"}),
}


def table(part: str) -> str:
    if part in COLUMNS:
        return tabulated(f"timing-{part}", *COLUMNS[part])
    cases = {name: values["cases"] for name, values in stored("timing-attacks").items()}
    sizes = ["{pixels} px × {images:,}".format(**case) for case in next(iter(cases.values()))]
    cost = "{microseconds:,.0f} ({share:.0%})"
    rows = [[name, *(cost.format(**case) for case in row)] for name, row in cases.items()]
    return markdown(["Attack", *sizes], rows)
