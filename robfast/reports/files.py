"""A report as HTML, Markdown, LaTeX, CSV and JSON."""

import json
from base64 import b64encode
from io import BytesIO
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from robfast.core.text import as_csv
from robfast.reports import cells, plots
from robfast.reports.markup import methods_files, rendered, tabular, write_texts
from robfast.reports.rows import Report
from robfast.results.methods import methods_of


def embedded(figure: Figure, dpi: int = 130) -> str:
    with BytesIO() as file, plots.any_name():
        figure.savefig(file, format="png", dpi=dpi)
        return f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"


def write_all(report: Report, root: Path) -> list[Path]:
    finished = [row for table in report.tables for row in table.rows]
    rows: list[dict[str, Any]] = [row.figures() | {"error": None} for row in finished]
    rows += [{"name": name, "warnings": [], "error": error} for name, error in report.failures]
    texts = {
        name: rendered(name, {"embedded": embedded}, report=report, cells=cells, plots=plots)
        for name in ("report.html", "report.md", "report.tex")
    }
    texts["report.csv"] = as_csv([row | {"warnings": " ".join(row["warnings"])} for row in rows])
    texts["report.json"] = json.dumps({"version": 1, "models": rows}, indent=2)
    for number, table in enumerate(report.tables, 1):
        texts[f"table-{number}.tex" if number > 1 else "table.tex"] = tabular(cells.grid(table))
    if finished:
        texts |= methods_files(methods_of([row.folder for row in finished]))
    return write_texts(root, texts)
