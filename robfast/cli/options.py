"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import torch
from typer import Argument, Option

BUNDLED = "robfast.bundled:model"

ModelName = Annotated[
    str | None,
    Argument(help="file.py:callable or package.module:callable. Default: the bundled model."),
]
Weights = Annotated[Path | None, Option(help="A state dict: .safetensors or .pt.")]
Device = Annotated[str | None, Option(help="Default: cuda if there is one, else cpu.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on stdout.")]


def device_or_default(device: str | None) -> str:
    return device or ("cuda" if torch.cuda.is_available() else "cpu")
