"""An ONNX file as a model without gradients, through ONNX Runtime on the CPU."""

import re
import sys
from collections import namedtuple
from collections.abc import Callable
from functools import cache
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from robfast.core import limits
from robfast.core.errors import InputError, first_line, require_extra
from robfast.core.settings import Normalisation
from robfast.core.threat import Bounds, Threat
from robfast.data.files import require_file
from robfast.data.layouts import LAST, may_be_channels_last
from robfast.model.heads import ENCODER_NAMES, OUTPUT_NAMES

NAME = re.compile(r"(?P<file>.*\.onnx)(:(?P<output>.+))?", re.IGNORECASE)
WEIGHT_ENDINGS = (".data", "_data")  # of files in which exporters keep the weights
FLOATS = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64"}
PIXELS = FLOATS | {"tensor(uint8)": "uint8"}
LEVELS = 256
QUANTISED = ("tensor(int8)", "tensor(uint8)")
ZIP_MAP = "seq(map(int64,tensor(float)))"  # scikit-learn's scores: a dictionary for each sample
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


def is_one_number(output: Any) -> bool:
    return all(side == 1 for side in output.shape[1:])


def holds_scores(output: Any) -> bool:
    is_quantised_row = output.type in QUANTISED and len(output.shape) == 2
    if is_quantised_row:
        return not is_one_number(output)
    return output.type in FLOATS or output.type == ZIP_MAP


def may_be_confidence(output: Any) -> bool:
    """The runtime gives no shape for a ZipMap, or where the file declares none."""
    return len(output.shape) > 0 and is_one_number(output)


def chosen_outputs(path: Path, outputs: list[Any], name: str | None) -> tuple[list[str], str]:
    """The names of those that may be the answer, and the access that they give."""
    listed = ", ".join(f"{output.name} ({output.type})" for output in outputs)
    if name is not None:
        outputs = [output for output in outputs if output.name == name]
        if not outputs:
            raise InputError(f"{path} has no output {name}; name one of {listed}")
    scores = [output for output in outputs if holds_scores(output)]
    integers = [output for output in outputs if output.type.startswith(INTEGERS)]
    labels = [output.name for output in integers if is_one_number(output)]
    if labels and all(may_be_confidence(output) for output in scores):
        if len(labels) > 1:
            raise several_outputs(path, labels)
        return labels, "labels"
    if not scores:
        raise InputError(
            f"{path} returns {listed}; export it with a tensor of scores or one class number for "
            "each image, and number the classes of any ZipMap from 0"
        )
    names = [output.name for output in scores]
    return ["logits"] if "logits" in names else names, "scores"


def several_outputs(path: Path, names: list[str]) -> InputError:
    return InputError(
        f"{path} has the outputs {', '.join(names)}",
        f"name the one that you mean, as in {path.name}:{names[-1]}",
    )


def zipped_scores(rows: list[dict[int, float]]) -> NDArray[np.float32]:
    """A ZipMap's, with a column for each class number. A number that it lacks never leads."""
    classes = list(rows[0])
    if min(classes) < 0 or max(classes) >= limits.CLASSES:
        raise ValueError("its ZipMap's classes must be numbered from 0")
    scores = np.array([[row[number] for number in classes] for row in rows], np.float32)
    lowest = scores.min(1, keepdims=True).clip(max=0)
    table: NDArray[np.float32] = lowest.repeat(max(classes) + 1, axis=1)
    table[:, classes] = scores
    return table


def with_batch_axis(output: Any, rows: int) -> NDArray[Any]:
    """An export for one image may have squeezed that axis away."""
    if isinstance(output, list):
        return zipped_scores(output)
    values = np.asarray(output)
    return values if values.shape[:1] == (rows,) else values[None]


def fixed_rows(image_input: Any, outputs: list[Any]) -> int | None:
    """The batch size that it was exported for. A reshape may have fixed it in the outputs alone."""
    rows = image_input.shape[0] if image_input.shape else None
    if isinstance(rows, int) and rows > 0:
        return rows
    return 1 if any(output.shape[:1] == [1] for output in outputs) else None


class OnnxModel(nn.Module):
    """Takes any batch, whatever batch size the file was exported for."""

    def __init__(self, path: Path | str, output: str | None = None) -> None:
        super().__init__()
        path = Path(path)
        session = open_session(path)
        inputs = session.get_inputs()  # without the initializers
        if len(inputs) != 1:
            input_names = ", ".join(entry.name for entry in inputs)
            raise InputError(
                f"{path} takes {len(inputs)} inputs ({input_names}); "
                "export it with the images alone"
            )
        (image_input,) = inputs
        if image_input.type not in PIXELS:
            raise InputError(
                f"{path} takes a {image_input.type}; export it for floating-point or uint8 pixels"
            )
        names, self.access = chosen_outputs(path, session.get_outputs(), output)
        self.output_names = names
        self.shape = tuple(image_input.shape)
        self.rows = fixed_rows(image_input, [o for o in session.get_outputs() if o.name in names])
        self.takes_levels = PIXELS[image_input.type] == "uint8"
        input_name = image_input.name
        dtype = PIXELS[image_input.type]

        # A closure, since a session cannot be copied with the module.
        def run(batch: Any) -> Any:
            return session.run(names, {input_name: batch.astype(dtype, order="C")})

        self.run: Callable[[Any], Any] = run
        # Results folders tell modules apart by their tensors.
        self.register_buffer("digest", torch.frombuffer(digest_of(path), dtype=torch.uint8))

    def answers(self, pixels: NDArray[Any]) -> list[list[NDArray[Any]]]:
        """Each batch's outputs."""
        has_no_batch_axis = len(self.shape) == pixels.ndim - 1 == 3 and self.shape[0] != 1
        if has_no_batch_axis and isinstance(self.shape[0], int):
            return [[with_batch_axis(part, 1) for part in self.run(image)] for image in pixels]
        rows = self.rows or len(pixels)
        padding = pixels[:1].repeat(-len(pixels) % rows, axis=0)  # fills the last batch
        padded = np.concatenate([pixels, padding])
        batches = np.split(padded, len(padded) // rows)
        return [[with_batch_axis(part, rows) for part in self.run(batch)] for batch in batches]

    def forward(self, images: Tensor) -> Any:
        pixels = images.detach().cpu().numpy()
        if self.takes_levels:
            pixels = pixels.round().clip(0, LEVELS - 1)
        try:
            by_batch = self.answers(pixels)
        except Exception as error:  # as a torch model fails, so that the checks explain it
            message = f"its input has the shape {self.shape} ({cause_of(error)})"
            raise RuntimeError(message) from error
        outputs = []
        for parts in zip(*by_batch, strict=True):
            joined = torch.from_numpy(np.concatenate(parts)[: len(images)]).to(images.device)
            is_quantised = self.access == "scores" and not joined.is_floating_point()
            outputs.append(joined.float() if is_quantised else joined)
        if len(outputs) == 1:
            return outputs[0]
        if set(self.output_names) <= ENCODER_NAMES:
            return dict(zip(self.output_names, outputs, strict=True))
        return named_outputs(tuple(self.output_names))(*outputs)


@cache
def named_outputs(names: tuple[str, ...]) -> Any:
    """A tuple, as ONNX's outputs are in order, in which the usual names are found too."""
    return namedtuple("Outputs", names, rename=True)


def load(name: str, has_classes: bool) -> OnnxModel:
    """Of `file.onnx` or `file.onnx:output`. Only classes can tell which output is meant."""
    match = NAME.fullmatch(name)
    assert match is not None
    model = OnnxModel(match["file"], match["output"])
    names = model.output_names
    if not has_classes and len(names) > 1 and not set(names) & set(OUTPUT_NAMES):
        raise several_outputs(Path(match["file"]), names)
    return model


def implied_access(model: object) -> str:
    """The most that an attacker can see of it: gradients, scores or labels."""
    return model.access if isinstance(model, OnnxModel) else "gradients"


def implied_layout(model: object) -> str | None:
    """Channels last, if an ONNX file declares so. A side of no fixed size is no channel axis."""
    if not (isinstance(model, OnnxModel) and len(model.shape) == 4):
        return None
    sides = [side if isinstance(side, int) else sys.maxsize for side in model.shape[1:]]
    return LAST if may_be_channels_last(sides) else None


def implied_levels(model: object) -> int | None:
    return LEVELS if isinstance(model, OnnxModel) and model.takes_levels else None


def to_levels(bounds: Bounds, normalisation: Normalisation | None) -> Normalisation:
    """What turns pixels into a uint8 input's levels."""
    if normalisation:
        raise InputError("the model takes uint8 pixels, and so no mean or std; leave them out")
    return Normalisation((bounds.low,), (bounds.span / (LEVELS - 1),))


def check_levels(threat: Threat) -> None:
    """Rounding to uint8 could take a point between two levels out of the ball."""
    if not (threat.is_discrete or (threat.region and threat.region.levels == LEVELS)):
        raise InputError(
            f"the model takes uint8 pixels, and {threat} allows points between their levels",
            "export it for floating-point pixels",
            in_python=f"use Linf with levels={LEVELS}",
            on_command_line=f"use `robfast evaluate` in Linf with --levels {LEVELS}",
        )
