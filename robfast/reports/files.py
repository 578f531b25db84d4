"""Writes reports as HTML, Markdown, LaTeX, CSV and JSON, escaping users' text for each."""

import json
import re
from base64 import b64encode
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from robfast.core.errors import writing
from robfast.core.text import as_csv, printable
from robfast.reports import plots
from robfast.reports.corruptions import CorruptionRow
from robfast.reports.rows import AttackRow
from robfast.reports.tables import Report
from robfast.results.methods import WILSON, Paragraph, methods_of

LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
    "-": "-{}",  # no ligature
    "/": r"/\allowbreak{}",
    "[": "{[}",
    "ε": r"$\varepsilon$",
    "∞": r"$_\infty$",
    "→": r"$\to$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "–": "--",
}
ACCENTED = "àáâãäåæçèéêëìíîïñòóôõöøùúûüýÿßćčřšžłńśźż"  # what every pdflatex can set
CORRUPTION_COLUMNS = (
    "rank",
    "model",
    "data",
    "n",
    "accuracy",
    "published_accuracy",
    "mce",
    "published_mce",
    "scope",
)


def latex(text: str) -> str:
    def shown(character: str) -> str:
        is_safe = character.isascii() or character.lower() in ACCENTED
        return LATEX.get(character, character if is_safe else f"(U+{ord(character):04X})")

    escaped = "".join(map(shown, printable(text)))
    escaped = re.sub(r"\bL([012])(?= \$\\varepsilon)", r"L$_\1$", escaped)
    return escaped.replace(r" $\varepsilon$ = ", r"~$\varepsilon$~=~")


def markdown(text: str) -> str:
    text = re.sub(r"[\\`*_\[\]|~$#]", r"\\\g<0>", printable(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def rendered(template: str, filters: dict[str, Callable[..., str]], **values: object) -> str:
    templates = Environment(
        loader=PackageLoader("robfast.reports"),
        autoescape=template.endswith(".html"),
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"latex": latex, "markdown": markdown} | filters
    return templates.get_template(template).render(**values)


def tabular(rows: list[dict[str, str]]) -> str:
    """A table for LaTeX's `\\input`. The column "model" is set left, and the others right."""
    return rendered("tabular.tex", {}, rows=rows)


def methods_files(paragraph: Paragraph) -> dict[str, str]:
    return {
        "methods.md": paragraph.text(markdown),
        "methods.tex": paragraph.rendered(latex, lambda key: f"~\\cite{{{key}}}") + "\n",
        "references.bib": paragraph.bibtex(),
    }


def write_texts(root: Path, texts: dict[str, str]) -> list[Path]:
    for name, text in texts.items():
        with writing(root / name):
            (root / name).write_text(text, "utf-8", newline="")
    return [root / name for name in texts]


def embedded(figure: Figure, dpi: int = 130) -> str:
    with BytesIO() as file, plots.missing_glyphs_allowed():
        figure.savefig(file, format="png", dpi=dpi)
        return f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"


def corruption_files(report: Report) -> dict[str, str]:
    """They have each kind and severity, which a table has no room for."""
    rows = [
        row.shares() | {"rank": row.rank} for row in report.rows if isinstance(row, CorruptionRow)
    ]
    if not rows:
        return {}
    content = {"version": 1, "models": rows, "failures": dict(report.failures)}
    return {
        "corruptions.json": json.dumps(content, indent=2),
        "corruptions.csv": as_csv([{key: row[key] for key in CORRUPTION_COLUMNS} for row in rows]),
    }


def write_all(report: Report, root: Path) -> list[Path]:
    rows: list[dict[str, Any]] = [row.fields() | {"error": None} for row in report.rows]
    rows += [{"name": name, "warnings": [], "error": error} for name, error in report.failures]
    texts = {
        name: rendered(name, {"embedded": embedded}, report=report, plots=plots)
        for name in ("report.html", "report.md", "report.tex")
    }
    texts["report.csv"] = as_csv([row | {"warnings": " ".join(row["warnings"])} for row in rows])
    texts["report.json"] = json.dumps({"version": 1, "models": rows}, indent=2)
    for number, table in enumerate(report.tables, 1):
        texts[f"table-{number}.tex" if number > 1 else "table.tex"] = tabular(table.grid())
    attacks = [row for row in report.rows if isinstance(row, AttackRow)]
    if attacks:
        intervals = [WILSON] if any(row.summary.headline.interval for row in attacks) else []
        texts |= methods_files(methods_of([row.folder for row in attacks], intervals))
    return write_texts(root, texts | corruption_files(report))
