"""Small copies of predicted maps, kept so that a result can be drawn without its model."""

import zlib
from base64 import b64decode, b64encode
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

SKETCHED = 20  # the first samples
SIDE = 256  # at most


def shrunk(classes: Tensor) -> Tensor:
    stride = -(-max(classes.shape) // SIDE)
    return classes[::stride, ::stride]


def packed(classes: Tensor) -> dict[str, Any]:
    small = shrunk(classes).cpu().numpy().astype("<i4")
    return {"width": small.shape[1], "classes": b64encode(zlib.compress(small.tobytes())).decode()}


def unpacked(sketch: dict[str, Any]) -> NDArray[np.int32]:
    data = zlib.decompressobj().decompress(b64decode(sketch["classes"]), 4 * SIDE**2)
    return np.frombuffer(data, "<i4").reshape(-1, sketch["width"])
