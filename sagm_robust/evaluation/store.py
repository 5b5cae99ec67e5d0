"""A finished run on disk. Reading one needs no torch."""

import json
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sagm_robust.core.errors import InputError
from sagm_robust.core.files import atomic

FORMAT_VERSION = 1
SUMMARY, ROWS, PAGE, SPREADSHEET = "report.json", "rows.npz", "report.html", "samples.csv"
EXAMPLES = "examples"

Record = dict[str, Any]
Table = dict[str, np.ndarray]
"""Columns of equal length, by name."""
Tables = dict[str, Table]

_SUMMARY_KEYS = {"images", "model", "data", "threat", "attacks", "settings", "checks", "curve"}


@dataclass(frozen=True)
class Run:
    """What `evaluate` found."""

    folder: Path
    summary: Record
    """The contents of report.json."""
    rows: Table
    """One row per image."""
    pictures: Table
    """Thumbnails of some rows: `row`, `original`, `change` and `result`."""

    @property
    def clean_accuracy(self) -> float:
        return self.summary["clean_accuracy"]

    @property
    def robust_accuracy(self) -> float:
        return self.summary["robust_accuracy"]

    def class_name(self, index: int) -> str:
        return "no answer (NaN)" if index < 0 else self.summary["data"]["classes"][index]

    def save(self) -> None:
        """The summary goes last, since it marks the run as finished."""
        write_tables(self.folder / ROWS, {"rows": self.rows, "pictures": self.pictures})
        write_record(self.folder / SUMMARY, self.summary)

    @classmethod
    def load(cls, path: str | Path) -> "Run":
        """Read a run from its folder, or from any file in it."""
        folder = Path(path).parent if Path(path).is_file() else Path(path)
        if not (folder / SUMMARY).is_file():
            raise InputError(
                f"{path} holds no finished run: give a folder that `evaluate` wrote, "
                "or repeat a stopped `evaluate` to finish it."
            )
        summary, tables = read_record(folder / SUMMARY), read_tables(folder / ROWS)
        rows = tables.get("rows", {})
        if not summary.keys() >= _SUMMARY_KEYS or len(rows.get("id", ())) != summary["images"]:
            raise InputError(f"{SUMMARY} and {ROWS} in {folder} do not match: evaluate again.")
        return cls(folder, summary, rows, tables["pictures"])


def write_record(path: Path, record: Record) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION} | record, indent=2, allow_nan=False)
    with atomic(path) as scratch:
        scratch.write_text(text + "\n", "utf-8")


def read_record(path: Path) -> Record:
    try:
        record = json.loads(path.read_bytes())
        version = record["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or not from `evaluate`: evaluate again.") from error
    if version != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}: upgrade sagm-robust to read it.")
    return record


def write_tables(path: Path, tables: Tables) -> None:
    arrays: dict[str, Any] = {
        f"{name}/{key}": column for name, table in tables.items() for key, column in table.items()
    }
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **arrays)


def read_tables(path: Path) -> Tables:
    tables: Tables = {}
    try:
        with path.open("rb") as stream, np.load(stream, allow_pickle=False) as file:
            for key in file.files:
                name, column = key.split("/", 1)
                tables.setdefault(name, {})[column] = file[key]
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is missing or damaged: delete it and evaluate again.") from error
    return tables


def concatenate(parts: Sequence[Tables]) -> Tables:
    return {
        name: {key: np.concatenate([part[name][key] for part in parts]) for key in table}
        for name, table in parts[0].items()
    }
