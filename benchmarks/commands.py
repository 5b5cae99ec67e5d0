"""Runs the command line as a user would, and measures it from outside."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Usage:
    seconds: float
    """By the clock, start-up included."""
    megabytes: int
    """Peak resident memory."""


def command(*words: object, quiet: bool = True, source: Path | None = None) -> Usage:
    """`source` is the folder of another version of the package."""
    start = time.perf_counter()
    arguments = [sys.executable, "-m", "sagm_robust", *map(str, words)]
    process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL if quiet else None, cwd=source)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(arguments)} failed")
    return Usage(round(time.perf_counter() - start, 2), usage.ru_maxrss // 1024)


def evaluated(
    *flags: object, out: Path | None = None, source: Path | None = None
) -> tuple[dict[str, Any], Usage]:
    """The report.json of `evaluate` with these flags."""
    with tempfile.TemporaryDirectory() as scratch:
        usage = command("evaluate", *flags, "--out", out or scratch, source=source)
        return json.loads(Path(out or scratch, "report.json").read_text()), usage
