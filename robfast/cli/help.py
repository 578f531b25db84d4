"""The layout of `--help`. Typer's own leaves too little of 80 columns for the text, and cuts or
splits the examples in it."""

from collections.abc import Iterator, Mapping
from textwrap import fill
from typing import Any

SECTIONS = "Commands", "Arguments", "Options", "Model", "Data", "Threat", "Attack", "Goal", "Speed"
WIDEST_TERM = 20  # a longer one has its text on the next line


def term(parameter: Any) -> str:
    """As it is typed. Without a metavar, an option's last word stands for its value."""
    if parameter.param_type_name == "argument":
        return f"{parameter.name.upper()}{'...' * (parameter.nargs != 1)}"
    flags = ", ".join([*parameter.opts, *parameter.secondary_opts])
    value = parameter.metavar or flags.rpartition("-")[2].upper()
    return flags if parameter.is_flag else f"{flags} {value}"


def description(parameter: Any) -> str:
    is_plain = parameter.default is None or isinstance(parameter.default, bool)
    is_said = is_plain or "Default: " in parameter.help
    return f"{parameter.help}{'' if is_said else f' Default: {parameter.default}.'}"


def wrapped(text: str, width: int, first: str = "") -> str:
    indents: dict[str, Any] = {"initial_indent": first, "subsequent_indent": " " * len(first)}
    words = " ".join(text.split()).replace("Default: ", "Default:\N{NO-BREAK SPACE}")
    lines = fill(words, width, break_long_words=False, break_on_hyphens=False, **indents)
    return lines.replace("\N{NO-BREAK SPACE}", " ")


def listing(rows: Mapping[str, str], column: int, width: int) -> Iterator[str]:
    for name, text in rows.items():
        if is_long := len(name) > column:
            yield f"  {name}"
        yield wrapped(text, width, f"  {'' if is_long else name:<{column}}  ")


def page(context: Any, width: int, commands: Mapping[str, str] | None = None) -> str:
    sections: dict[str, dict[str, str]] = {title: {} for title in SECTIONS}
    sections["Commands"] |= commands or {}
    usage = ["Usage:", context.command_path, *["COMMAND"] * bool(commands)]
    for parameter in context.command.get_params(context):
        title = getattr(parameter, "rich_help_panel", None) or "Options"
        if parameter.param_type_name == "argument":
            title = "Arguments"
            usage.append(term(parameter) if parameter.required else f"[{term(parameter)}]")
        sections[title][term(parameter)] = description(parameter)
    column = min(WIDEST_TERM, max(len(name) for rows in sections.values() for name in rows))
    paragraphs = [" ".join([*usage, "[OPTIONS]"]), *context.command.help.strip().split("\n\n")]
    blocks = [wrapped(paragraph, width) for paragraph in paragraphs]
    for title, rows in sections.items():
        if rows:
            blocks.append("\n".join([f"{title}:", *listing(rows, column, width)]))
    return "\n\n".join(blocks)
