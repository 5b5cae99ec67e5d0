"""The tables that the terminal and the pages share, as text."""

from sagm_robust.evaluation.store import Record
from sagm_robust.report.words import NORMS, number, p_value, percent, points

Grid = list[list[str]]
"""Rows of cells. The first is the header."""

MOST_CLASSES = 20


def attack_rates(summary: Record) -> Grid:
    header = ["Attack", "Success", "Incl. already wrong", "Mean queries", "Median"]
    return [header] + [
        [
            name,
            *(percent(attack[key]) for key in ("success_rate", "paper_success_rate")),
            *(number(attack[key]) for key in ("mean_queries", "median_queries")),
        ]
        for name, attack in summary["attacks"].items()
    ]


def attack_sizes(summary: Record) -> Grid:
    keys = sorted(NORMS)
    return [["Attack", *(NORMS[key] for key in keys), "SSIM"]] + [
        [name, *(number(attack[key]) for key in (*keys, "ssim"))]
        for name, attack in summary["attacks"].items()
    ]


def changes(comparison: Record) -> Grid:
    return [["Accuracy", "Before", "After", "Points", "95% interval", "Paired test"]] + [
        [
            title,
            percent(change["before"]),
            percent(change["after"]),
            points(change["change"]),
            " to ".join(map(points, change["interval"])),
            p_value(change["p_value"]),
        ]
        for title, change in (("Clean", comparison["clean"]), ("Robust", comparison["robust"]))
    ]


def weakest(by_class: list[Record], key: str) -> list[Record]:
    return sorted(by_class, key=lambda row: (row[key], row.get("median_distance") or 0))[
        :MOST_CLASSES
    ]


def class_changes(comparison: Record) -> Grid:
    return [["Class", "Images", "Clean", "Robust"]] + [
        [
            row["class"],
            f"{row['images']:,}",
            *(f"{row[f'{k}_before']:.0%} → {row[f'{k}_after']:.0%}" for k in ("clean", "robust")),
        ]
        for row in weakest(comparison["by_class"], "robust_after")
    ]
