"""Philox4x32-10 in NumPy, for the eager back end. Torch has no unsigned 64-bit multiply."""

import numpy as np
from numpy.typing import NDArray

from robfast.kernels.table import Commands

LOW, HALF = np.uint64(0xFFFFFFFF), np.uint64(32)
Words = NDArray[np.uint64]  # each holds 32 bits


def philox(seed: int, a: Words, b: Words, c: Words, d: Words) -> tuple[Words, Words, Words, Words]:
    key_low, key_high = np.uint64(seed) & LOW, np.uint64(seed) >> HALF
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, c = (second >> HALF) ^ b ^ key_low, (first >> HALF) ^ d ^ key_high
        b, d = second & LOW, first & LOW
        key_low, key_high = (
            (key_low + np.uint64(0x9E3779B9)) & LOW,
            (key_high + np.uint64(0xBB67AE85)) & LOW,
        )
    return a, b, c, d


def noise(seed: int, commands: Commands, length: int) -> NDArray[np.float32]:
    """A row of uniform noise in [−1, 1) for each command."""
    groups = np.arange((length + 3) // 4, dtype=np.uint64)
    counters = (commands[name].astype(np.uint32)[:, None] for name in ("step", "run", "sample"))
    words = philox(seed, groups, *(counter.astype(np.uint64) for counter in counters))
    bits = np.stack(words, axis=2).reshape(len(commands), -1)[:, :length] >> 8
    return bits.astype(np.float32) * np.float32(2**-23) - np.float32(1)
