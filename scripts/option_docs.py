"""Gives the manual's reference the options that `with_options` adds when robfast is imported."""

import inspect
from typing import Any

import griffe


class OptionDocs(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if not any("with_options" in str(decorator.value) for decorator in func.decorators):
            return
        function, own = griffe.dynamic_import(func.path), list(func.parameters)[:-1]
        added = [
            griffe.Parameter(name, kind=griffe.ParameterKind.keyword_only, default=repr(p.default))
            for name, p in inspect.signature(function).parameters.items()
            if name not in func.parameters
        ]
        func.parameters = griffe.Parameters(*own, *added)
        if text := inspect.getdoc(function):
            func.docstring = griffe.Docstring(text, parent=func)
