"""Text in LaTeX, Markdown and HTML. Users' text stays text in each."""

import re
from collections.abc import Callable
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from robfast.core.errors import writing
from robfast.core.text import printable
from robfast.results.methods import Paragraph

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
    "–": "--",
}
ACCENTED = "àáâãäåæçèéêëìíîïñòóôõöøùúûüýÿßćčřšžłńśźż"  # what every pdflatex can set


def latex(text: str) -> str:
    def shown(character: str) -> str:
        is_safe = character.isascii() or character.lower() in ACCENTED
        return LATEX.get(character, character if is_safe else f"(U+{ord(character):04X})")

    escaped = "".join(map(shown, printable(text)))
    escaped = re.sub(r"\bL([12])(?= \$\\varepsilon)", r"L$_\1$", escaped)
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
    """To `\\input`. The column "model" is set left, and the others right."""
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
