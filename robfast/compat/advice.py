"""A refusal's advice, in the terms of the library that the user called."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from robfast.core.errors import RobfastError

OUT_OF_RANGE = r"(?<=\d); [^;]*range as bounds.*"
TOO_FEW_CLASSES = "use another attack, such as the default"
SQUARE = r"the attack ('race' or )?'square'"
OTHER_TASKS = r"\. If they are no classes.*"
BATCH_OF_ONE = "use a batch size of 1"

# Each maps a pattern in robfast's own message to what takes its place.
COMMON = {
    OUT_OF_RANGE: "; give pixels and eps in [0, 1], and let the model rescale them",
    OTHER_TASKS: "",
    "--data-dir": "data_dir",
    r"To attack its survivors with this one.*|To keep its work.*": "Choose another folder",
}
AUTOATTACK = COMMON | {
    TOO_FEW_CLASSES: "use version='race', or 'custom' with attacks_to_run=['apgd-ce', 'square']",
    SQUARE: "version='custom' with attacks_to_run=['square']",
    "^batch_size": "bs",
}
BENCHMARK = COMMON | {TOO_FEW_CLASSES: "use attack='race'", f", or use {SQUARE}.*": ""}
CRATTACK = COMMON | {
    f", or use {SQUARE}.*": "",
    BATCH_OF_ONE: "give one image at a time",
    "^batch_size": "bs",
}
TORCHATTACKS = {
    OTHER_TASKS: "",
    OUT_OF_RANGE: "; give pixels in [0, 1], or normalised images after "
    "set_normalization_used(mean, std) with their own mean and std",
    TOO_FEW_CLASSES: "use APGD with loss='ce', FAB or Square",
    SQUARE: "torchattacks.Square",
    BATCH_OF_ONE: "give one image at a time",
    ", or a Dataset of .*": "",
}


@contextmanager
def reworded(advice: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except RobfastError as error:
        message = str(error)
        for ours, theirs in advice.items():
            message = re.sub(ours, theirs, message)
        error.args = (message,)
        raise
