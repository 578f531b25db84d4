"""What can be done to the search copy, and how a choice is written down."""

from enum import Flag, auto

import torch

from robfast.core.errors import InputError
from robfast.core.settings import choose


class Tuning(Flag):
    OFF = 0
    FROZEN = auto()  # a copy without weight gradients, with batch norm folded and Swish replaced
    CHANNELS_LAST = auto()
    NATIVE = auto()  # robfast's own CPU convolutions
    BF16 = auto()
    FP16 = auto()
    AUTOCAST = auto()  # for a model that does not work wholly in half precision
    COMPILE = auto()
    GRAPHS = auto()
    FUSED = auto()  # the whole network on robfast's CPU kernels

    def __str__(self) -> str:
        return "+".join(word for word, option in WORDS.items() if option in self) or "off"

    @property
    def dtype(self) -> torch.dtype | None:
        """The reduced precision, if any."""
        if Tuning.BF16 in self:
            return torch.bfloat16
        return torch.float16 if Tuning.FP16 in self else None

    @property
    def autocast(self) -> torch.dtype | None:
        return self.dtype if Tuning.AUTOCAST in self else None


FUSED = Tuning.FROZEN | Tuning.FUSED
WORDS = {str(option.name).lower().replace("_", "-"): option for option in Tuning}


def keeps_float32(text: str) -> bool:
    return str(text).strip().lower() == "float32"


def parse_tuning(text: str) -> Tuning | None:
    """None leaves the choice to a trial."""
    words = str(text).strip().lower().split("+")
    if words == ["auto"] or keeps_float32(text):
        return None
    if words == ["off"]:
        return Tuning.OFF
    tuning = Tuning.FROZEN
    for word in words:
        tuning |= choose("tuning (other than auto, float32 and off)", word, WORDS)
    if len(tuning & (Tuning.NATIVE | Tuning.BF16 | Tuning.FP16)) > 1:
        raise InputError("tune can have only one of native (which is float32), bf16 and fp16")
    if Tuning.AUTOCAST in tuning and tuning.dtype is None:
        raise InputError("tune can have autocast only with bf16 or fp16")
    if Tuning.FUSED in tuning and tuning != FUSED:
        raise InputError("a fused network takes no other tuning")
    return tuning


def reduced_precisions(device: torch.device) -> list[Tuning]:
    """Those that the hardware has, finest first."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return [Tuning.FP16, Tuning.BF16][: max(major - 6, 0)]
    return [Tuning.BF16] if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else []
