"""Refreshes the tables of docs/benchmarks.md from the stored results.

    python -m benchmarks.page

A table follows a comment that names its benchmark, and any arguments of that module's `report`.
"""

import re
from importlib import import_module
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def refreshed(text: str) -> str:
    def fill(match: re.Match[str]) -> str:
        name, *arguments = match[1].split()
        return f"<!-- {match[1]} -->\n{import_module(f'benchmarks.{name}').report(*arguments)}\n"

    return re.sub(r"<!-- ([\w ]+) -->\n(\|.*\n)*", fill, text)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
