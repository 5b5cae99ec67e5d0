"""A run's rows as CSV."""

import csv
import math

import numpy as np

from sagm_robust.core.files import atomic
from sagm_robust.evaluation.store import SPREADSHEET, Run
from sagm_robust.report.words import printable


def write_spreadsheet(run: Run) -> None:
    names = np.array(run.summary["data"]["classes"], dtype=object)[run.rows["label"]]
    columns = {key: run.rows[key] for key in ("id", "name", "label")} | {"class": names} | run.rows
    with (
        atomic(run.folder / SPREADSHEET) as scratch,
        scratch.open("w", encoding="utf-8", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_cell, columns))
        writer.writerows(map(_cell, row) for row in zip(*columns.values(), strict=True))


def _cell(value: object) -> object:
    if isinstance(value, str):
        # A spreadsheet would run text that starts like a formula; an apostrophe keeps it text.
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) else text
    if isinstance(value, np.floating):
        return str(value) if math.isfinite(value) else ""
    return int(value) if isinstance(value, np.bool_) else value
