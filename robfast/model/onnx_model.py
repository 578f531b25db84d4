"""An ONNX file as a model without gradients, through ONNX Runtime on the CPU."""

from collections.abc import Callable
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robfast.core.errors import InputError, first_line, require_extra
from robfast.data.files import require_file

SUFFIX = ".onnx"
BESIDE = ".data", "_data"  # the endings of files in which exporters keep the weights
FLOATS = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64"}


def open_session(path: Path) -> Any:
    runtime = require_extra("onnxruntime", "onnx", "an ONNX model")
    require_file(path)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # its errors are raised too
    # Its idle threads would take the cores from the attack's step.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return runtime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    except Exception as error:  # the runtime's errors have no base of their own
        raise InputError(
            f"{path} cannot be loaded ({first_line(error).rpartition(' : ')[2]}); export it again, "
            "keep its weights' file beside it, or upgrade onnxruntime"
        ) from None


def digest_of(path: Path) -> bytearray:
    digest = sha256()
    for part in filter(Path.is_file, (Path(f"{path}{ending}") for ending in ("", *BESIDE))):
        with part.open("rb") as file:
            digest.update(file_digest(file, "sha256").digest())
    return bytearray(digest.digest())


def chosen_outputs(path: Path, outputs: list[Any]) -> tuple[list[str], str]:
    """The names of those that may be the answer, and the access that they give."""

    def is_one_number(output: Any) -> bool:
        return all(side == 1 for side in output.shape[1:])

    scores = [output for output in outputs if output.type in FLOATS]
    whole = [o for o in outputs if o.type.startswith(("tensor(int", "tensor(uint"))]
    # One float beside a class number is its confidence.
    if (labels := [*filter(is_one_number, whole)]) and all(map(is_one_number, scores)):
        return [labels[0].name], "labels"
    if not scores:
        raise InputError(f"{path} returns neither scores nor class numbers; export it with logits")
    names = [output.name for output in scores]
    return ["logits"] if "logits" in names else names, "scores"


class OnnxModel(nn.Module):
    """Takes any batch, whatever batch size the file was exported for."""

    def __init__(self, path: Path | str) -> None:
        super().__init__()
        session = open_session(path := Path(path))
        if len(inputs := session.get_inputs()) != 1:
            raise InputError(
                f"{path} takes {len(inputs)} inputs ({', '.join(i.name for i in inputs)}); "
                "export it with the images alone"
            )
        name, kind, shape = inputs[0].name, inputs[0].type, inputs[0].shape
        if kind not in FLOATS:
            raise InputError(f"{path} takes a {kind}; export it for floating-point pixels")
        names, self.access = chosen_outputs(path, session.get_outputs())
        self.shape = tuple(shape)
        self.rows = shape[0] if shape and isinstance(shape[0], int) else None
        # A closure, since a session cannot be copied with the module.
        self.run: Callable[[Any], Any] = lambda batch: session.run(
            names, {name: batch.astype(FLOATS[kind], order="C")}
        )
        # Results folders tell modules apart by their tensors.
        self.register_buffer("digest", torch.frombuffer(digest_of(path), dtype=torch.uint8))

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, ...]:
        pixels, rows = images.detach().cpu().numpy(), self.rows or len(images)
        whole = np.concatenate([pixels, pixels[:1].repeat(-len(pixels) % rows, 0)])
        try:
            parts = [self.run(whole[i : i + rows]) for i in range(0, len(whole), rows)]
        except Exception as error:  # as a torch model fails, so that the checks explain it
            cause = first_line(error).rpartition(" : ")[2]
            raise RuntimeError(f"its input has the shape {self.shape} ({cause})") from error
        joined = (np.concatenate([*map(np.atleast_1d, part)]) for part in zip(*parts, strict=True))
        outputs = tuple(torch.from_numpy(part[: len(images)]).to(images.device) for part in joined)
        return outputs if len(outputs) > 1 else outputs[0]


def implied_access(model: object) -> str:
    """The most that an attacker can see of it: gradients, scores or labels."""
    return model.access if isinstance(model, OnnxModel) else "gradients"
