"""A report as a table in the terminal, JSON, and one page that needs no other file."""

import base64
from collections.abc import Sequence
from pathlib import Path

import cv2
import jinja2
import msgspec
import numpy as np

from tokenrt.bundle import Bundle
from tokenrt.bundle.manifest import LayerSummary
from tokenrt.report.compare import Comparison
from tokenrt.report.findings import Report
from tokenrt.utils.console import counted
from tokenrt.utils.files import write_whole
from tokenrt.utils.tables import Table

MOST_LAYERS = 12
MOST_CLASSES = 30  # the rest are folded away


def summary_table(comparison: Comparison) -> Table:
    report, rows = comparison.report, []
    for row, judged in zip(report.rows, [None, *comparison.judgements], strict=True):
        cells = {"": row.name}
        if row.score is not None:
            cells[report.metric] = f"{row.score:.2f}"
            cells[report.second_metric] = f"{row.second_score:.2f}"
        if comparison.judgements:
            cells["drop"] = _points(judged.drop) if judged else ""
            interval = f"{_points(judged.low)} to {_points(judged.high)}" if judged else ""
            cells["95% interval"] = interval
            cells |= {"verdict": row.verdict or "reference", "agreement": f"{row.agreement:.2f}%"}
        cells["in INT8"] = f"{row.int8_share:.1f}%"
        rows.append(cells | {"MB": f"{row.megabytes:.1f}", "ms": f"{row.milliseconds:.2f}"})
    backends = "; ".join(dict.fromkeys(row.backend for row in report.rows))
    images = counted(report.images, "image")
    title = f"{report.model}, with {report.weights}"
    return Table(title, f"{images} of {report.data}, on {backends}.", rows)


def print_summary(comparison: Comparison) -> None:
    report = comparison.report
    print("\n".join([report.summary, "", summary_table(comparison).markdown(), *report.notes]))


def write_files(comparison: Comparison, bundles: Sequence[Bundle], out: Path) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tokenrt.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"data_uri": _data_uri, "points": _points}
    report = comparison.report
    page = templates.get_template("report.html").render(
        report=report,
        table=summary_table(comparison),
        is_labelled=report.rows[0].score is not None,
        most_classes=MOST_CLASSES,
        layers=_most_sensitive(report, bundles),
        flips=comparison.gallery.flips,
        changes=comparison.gallery.changes(),
    )
    write_whole(out / "report.html", page.encode(errors="replace"))
    write_whole(out / "report.json", msgspec.json.format(msgspec.json.encode(report)))


def _most_sensitive(report: Report, bundles: Sequence[Bundle]) -> dict[str, list[LayerSummary]]:
    """The most sensitive layers of each INT8 bundle, which has its own ranges and choices."""
    found = {}
    for row, bundle in zip(report.rows, bundles, strict=True):
        measured = [each for each in bundle.manifest.layers if each.sensitivity]
        if measured and row.precision == "int8":
            found[row.name] = sorted(measured, key=lambda x: -(x.sensitivity or 0))[:MOST_LAYERS]
    return found


def _points(value: float) -> str:
    return f"{round(value, 2) + 0:.2f}"  # never -0.00


def _data_uri(picture: np.ndarray) -> str:
    content = cv2.imencode(".jpg", picture)[1].tobytes()
    return f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"
