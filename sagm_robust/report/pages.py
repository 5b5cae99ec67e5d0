"""Self-contained HTML pages."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from sagm_robust.core.files import atomic
from sagm_robust.evaluation.comparison import Comparison
from sagm_robust.evaluation.store import PAGE, Record, Run
from sagm_robust.report import charts, tables, words

_GALLERY, _LISTED = 12, 100


def write_report(run: Run) -> None:
    rows = run.rows
    broken = np.flatnonzero(rows["correct"] & ~rows["robust"])
    render(
        "report.html",
        run.folder / PAGE,
        run=run,
        summary=run.summary,
        radius_chart=charts.radius_chart({"": run}),
        success_chart=charts.success_chart(run),
        gallery=_gallery(run, broken),
    )


def write_comparison(comparison: Comparison, summary: Record, path: Path) -> None:
    before, after = comparison.before, comparison.after
    render(
        "compare.html",
        path,
        summary=summary,
        before=before.summary,
        radius_chart=charts.radius_chart({"after": after, "before": before}),
        fixed=_gallery(before, comparison.fixed),
        broken=_gallery(after, comparison.broken),
        listed=_LISTED,
    )


def render(template: str, path: Path, **values: Any) -> None:
    """Write one of `templates/`. Every value is escaped."""
    pages = Environment(
        loader=PackageLoader("sagm_robust.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.globals |= {"words": words, "tables": tables}
    pages.filters |= {"percent": words.percent, "png": _png, "svg": _svg, "count": "{:,}".format}
    with atomic(path) as scratch:
        scratch.write_text(pages.get_template(template).render(values), "utf-8", "replace")


def _gallery(run: Run, wanted: np.ndarray) -> list[Record]:
    """Some of the `wanted` rows that have pictures, taking each class in turn."""
    rows, pictures = run.rows, run.pictures
    places = np.flatnonzero(np.isin(pictures["row"], wanted))
    labels = rows["label"][pictures["row"][places]]
    turns = [int((labels[:index] == label).sum()) for index, label in enumerate(labels)]
    cards = []
    for place in places[np.lexsort((labels, np.array(turns)))][:_GALLERY]:
        row = pictures["row"][place]
        cards.append(
            {key: pictures[key][place] for key in ("original", "change", "result")}
            | {key: run.class_name(rows[key][row]) for key in ("label", "prediction")}
            | {"name": str(rows["name"][row]), "attack": str(rows["broken_by"][row])}
        )
    return cards


def _png(pixels: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return _data_url("png", file.getvalue())


def _svg(chart: bytes) -> str:
    return _data_url("svg+xml", chart)


def _data_url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
