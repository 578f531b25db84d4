"""Philox4x32-10 on Python integers, from Salmon et al. (SC 2011)."""

import numpy as np


def philox(counter, key):
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        high0, low0 = divmod(0xD2511F53 * c0, 2**32)
        high1, low1 = divmod(0xCD9E8D57 * c2, 2**32)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0, c1, c2, c3


def noise(seed, sample, run, step, length):
    """Uniform in [−1, 1), from the top 24 bits of each word."""
    key = (seed % 2**32, seed // 2**32)
    words = [
        w for group in range(0, length, 4) for w in philox((group // 4, step, run, sample), key)
    ]
    return np.array([word // 2**8 / 2**23 - 1 for word in words[:length]])
