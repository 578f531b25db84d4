"""A report as Markdown, LaTeX, HTML, CSV and JSON. Users' text stays text in each."""

import json
import re
import warnings
from base64 import b64encode
from io import BytesIO
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from robfast.core.errors import writing
from robfast.core.text import as_csv, printable
from robfast.reports import cells, plots
from robfast.reports.rows import Report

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
}
ACCENTED = "àáâãäåæçèéêëìíîïñòóôõöøùúûüýÿßćčřšžłńśźż"  # what every pdflatex can set


def latex(text: str) -> str:
    def shown(character: str) -> str:
        is_safe = character.isascii() or character.lower() in ACCENTED
        return LATEX.get(character, character if is_safe else f"(U+{ord(character):04X})")

    return "".join(map(shown, printable(text)))


def markdown(text: str) -> str:
    text = re.sub(r"[\\`*_\[\]|~$#]", r"\\\g<0>", printable(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def embedded(figure: Figure, dpi: int = 130) -> str:
    with BytesIO() as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the table has the name in full
        figure.savefig(file, format="png", dpi=dpi)
        return f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"


def rendered(report: Report, suffix: str) -> str:
    templates = Environment(
        loader=PackageLoader("robfast.reports"),
        autoescape=suffix == "html",
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"latex": latex, "markdown": markdown, "embedded": embedded}
    return templates.get_template(f"report.{suffix}").render(
        report=report, cells=cells, plots=plots
    )


def write_all(report: Report, root: Path) -> list[Path]:
    rows: list[dict[str, Any]] = []
    rows += [row.figures() | {"error": None} for table in report.tables for row in table.rows]
    rows += [{"name": name, "warnings": [], "error": error} for name, error in report.failures]
    texts = {suffix: rendered(report, suffix) for suffix in ("html", "md", "tex")}
    texts["csv"] = as_csv([row | {"warnings": " ".join(row["warnings"])} for row in rows])
    texts["json"] = json.dumps({"version": 1, "models": rows}, indent=2)
    paths = [root / f"report.{suffix}" for suffix in texts]
    for path, text in zip(paths, texts.values(), strict=True):
        with writing(path):
            path.write_text(text, "utf-8", newline="")
    return paths
