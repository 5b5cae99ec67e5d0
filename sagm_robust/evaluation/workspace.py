"""A run in progress: each chunk of images is stored as it finishes, so the run can resume."""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sagm_robust.core.errors import InputError
from sagm_robust.core.files import numbered
from sagm_robust.evaluation import store
from sagm_robust.evaluation.differences import unresumable
from sagm_robust.evaluation.store import Record, Tables

RUNS = Path("runs")
_UNFINISHED, _MANIFEST = "unfinished", "run.json"


def refuse_taken(folder: Path, *, save_images: bool) -> None:
    """Refuse a folder where a run would overwrite anything but its own unfinished work."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file: give --out a folder.")
    if (folder / store.SUMMARY).exists():
        raise InputError(f"{folder} already holds a finished run: choose another --out.")
    if (folder / _UNFINISHED / _MANIFEST).exists():
        return
    for name in (store.PAGE, store.SPREADSHEET, store.ROWS, *[store.EXAMPLES] * save_images):
        if (folder / name).exists():
            raise InputError(f"{folder / name} would be overwritten: choose another --out.")
    if any((folder / _UNFINISHED).glob("[!.]*")):
        raise InputError(f"{folder / _UNFINISHED} is in the way: choose another --out.")


@dataclass(frozen=True)
class Workspace:
    folder: Path
    manifest: Record
    """The model, data and settings, as the run's first start saw them."""

    @classmethod
    def open(cls, out: Path | None, manifest: Record) -> "Workspace":
        """Start or resume in `out`. Without it, use a fresh or matching folder under runs/."""
        folder = out or _pick(manifest)
        path = folder / _UNFINISHED / _MANIFEST
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            store.write_record(path, manifest)
            return cls(folder, manifest)
        stored = store.read_record(path)
        if found := unresumable(stored, manifest):
            raise InputError(
                f"{folder} holds an unfinished run that differs in {', '.join(found)}: "
                "repeat its command to resume it, or choose another --out."
            )
        return cls(folder, stored)

    def chunks(self) -> list[range]:
        """Fixed groups of rows, so that no row depends on who works on it, or when."""
        rows, size = range(self.manifest["images"]), self.manifest["chunk_size"]
        return [rows[start : start + size] for start in rows[::size]]

    def pending(self) -> list[range]:
        return [chunk for chunk in self.chunks() if not self._path(chunk).exists()]

    def done(self) -> int:
        """How many images are stored."""
        return self.manifest["images"] - sum(map(len, self.pending()))

    def write(self, chunk: range, tables: Tables) -> None:
        store.write_tables(self._path(chunk), tables)

    def read(self) -> Tables:
        return store.concatenate([store.read_tables(self._path(chunk)) for chunk in self.chunks()])

    def require_visible(self) -> None:
        if not (self.folder / _UNFINISHED / _MANIFEST).exists():
            raise InputError(f"A node cannot see {self.folder}: put --out on a shared disk.")

    def clear(self) -> None:
        """Remove the chunks, and the folder too if nothing else is in it."""
        shutil.rmtree(self.folder / _UNFINISHED)
        with suppress(OSError):
            self.folder.rmdir()

    def abandon(self) -> None:
        """Leave nothing behind of a run that stored no chunk."""
        if self.manifest["settings"]["save_images"]:
            shutil.rmtree(self.folder / store.EXAMPLES, ignore_errors=True)
        self.clear()

    def _path(self, chunk: range) -> Path:
        return self.folder / _UNFINISHED / f"{chunk.start:09}.npz"


def claim(folder: Path) -> bool:
    """Create `folder`, unless it is there already."""
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return False
    return True


def _pick(manifest: Record) -> Path:
    words = re.findall(r"[A-Za-z0-9]+", manifest["model"]["name"])
    base = RUNS / "-".join(["evaluate", *words[-4:]])[:80]
    return next(path for path in numbered(base) if claim(path) or _resumable(path, manifest))


def _resumable(folder: Path, manifest: Record) -> bool:
    path = folder / _UNFINISHED / _MANIFEST
    if (folder / store.SUMMARY).exists() or not path.is_file():
        return False
    try:
        return not unresumable(store.read_record(path), manifest)
    except InputError:  # damaged, or from another version: leave it alone
        return False
