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
WEIGHT_ENDINGS = (".data", "_data")  # of files in which exporters keep the weights
FLOATS = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64"}
INTEGERS = ("tensor(int", "tensor(uint")


def cause_of(error: Exception) -> str:
    """Without the codes that the runtime puts first."""
    return first_line(error).rpartition(" : ")[2]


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
            f"{path} cannot be loaded ({cause_of(error)}); export it again, "
            "keep its weights' file beside it, or upgrade onnxruntime"
        ) from None


def digest_of(path: Path) -> bytearray:
    digest = sha256()
    weight_files = [Path(f"{path}{ending}") for ending in WEIGHT_ENDINGS]
    for part in [path, *weight_files]:
        if part.is_file():
            with part.open("rb") as file:
                digest.update(file_digest(file, "sha256").digest())
    return bytearray(digest.digest())


def chosen_outputs(path: Path, outputs: list[Any]) -> tuple[list[str], str]:
    """The names of those that may be the answer, and the access that they give."""

    def is_one_number(output: Any) -> bool:
        return all(side == 1 for side in output.shape[1:])

    scores = [output for output in outputs if output.type in FLOATS]
    integers = [output for output in outputs if output.type.startswith(INTEGERS)]
    labels = [output for output in integers if is_one_number(output)]
    # One float beside a class number is its confidence.
    if labels and all(is_one_number(output) for output in scores):
        return [labels[0].name], "labels"
    if not scores:
        raise InputError(f"{path} returns neither scores nor class numbers; export it with logits")
    names = [output.name for output in scores]
    if "logits" in names:
        names = ["logits"]
    return names, "scores"


class OnnxModel(nn.Module):
    """Takes any batch, whatever batch size the file was exported for."""

    def __init__(self, path: Path | str) -> None:
        super().__init__()
        path = Path(path)
        session = open_session(path)
        inputs = session.get_inputs()
        if len(inputs) != 1:
            input_names = ", ".join(entry.name for entry in inputs)
            raise InputError(
                f"{path} takes {len(inputs)} inputs ({input_names}); "
                "export it with the images alone"
            )
        (image_input,) = inputs
        if image_input.type not in FLOATS:
            raise InputError(
                f"{path} takes a {image_input.type}; export it for floating-point pixels"
            )
        output_names, self.access = chosen_outputs(path, session.get_outputs())
        self.shape = tuple(image_input.shape)
        has_fixed_batch = len(self.shape) > 0 and isinstance(self.shape[0], int)
        self.rows: int | None = self.shape[0] if has_fixed_batch else None
        input_name = image_input.name
        dtype = FLOATS[image_input.type]

        # A closure, since a session cannot be copied with the module.
        def run(batch: Any) -> Any:
            return session.run(output_names, {input_name: batch.astype(dtype, order="C")})

        self.run: Callable[[Any], Any] = run
        # Results folders tell modules apart by their tensors.
        self.register_buffer("digest", torch.frombuffer(digest_of(path), dtype=torch.uint8))

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, ...]:
        pixels = images.detach().cpu().numpy()
        rows = self.rows or len(images)
        padding = pixels[:1].repeat(-len(pixels) % rows, axis=0)  # fills the last batch
        padded = np.concatenate([pixels, padding])
        try:
            by_batch = [self.run(padded[i : i + rows]) for i in range(0, len(padded), rows)]
        except Exception as error:  # as a torch model fails, so that the checks explain it
            message = f"its input has the shape {self.shape} ({cause_of(error)})"
            raise RuntimeError(message) from error
        outputs = []
        for parts in zip(*by_batch, strict=True):
            joined = np.concatenate([np.atleast_1d(part) for part in parts])
            outputs.append(torch.from_numpy(joined[: len(images)]).to(images.device))
        return tuple(outputs) if len(outputs) > 1 else outputs[0]


def implied_access(model: object) -> str:
    """The most that an attacker can see of it: gradients, scores or labels."""
    return model.access if isinstance(model, OnnxModel) else "gradients"
