"""The largest job that robfast takes on."""

import math
from collections.abc import Sequence

from robfast.core.errors import InputError

ELEMENTS = 2**24  # of one sample
CLASSES = 2**17
SAMPLES = 10**7
LOGITS = 2**31  # samples × classes, which are kept in memory
UNPACKED_BYTES = 2**35  # of a file that is read whole


def check_limit(count: int, limit: int, what: str, fix: str) -> None:
    if count > limit:
        raise InputError(f"{count:,} {what} are over the limit of {limit:,}; {fix}")


def check_size(shape: Sequence[int]) -> None:
    """Of a batch of images."""
    check_limit(math.prod(shape[:1]), SAMPLES, "samples", "evaluate them in parts")
    check_limit(math.prod(shape[1:]), ELEMENTS, "elements in a sample", "use smaller images")
