"""The conjugate-gradient rules in float64, with a bound on a float32 kernel's error."""

import numpy as np

RULES = {
    "hs": lambda d: -d["gu"] / d["su"],
    "fr": lambda d: d["gg"] / d["hh"],
    "pr": lambda d: -d["gu"] / d["hh"],
    "dy": lambda d: d["gg"] / d["su"],
    "hz": lambda d: -(d["gu"] - 2 * d["uu"] * d["gs"] / d["su"]) / d["su"],
    "dl": lambda d: -(d["gu"] - d["gs"]) / d["su"],
    "ls": lambda d: -d["gu"] / d["sh"],
}

DENOMINATORS = {"fr": "hh", "pr": "hh", "ls": "sh"}

# A dot product may be off by this share of the sum of its terms' sizes.
DOT_ERROR = 1e-5


def beta(rule, g, h, s):
    """β, and the bound: the sum of the changes that each dot product's error could make."""
    vectors = {name: np.asarray(v, np.float64) for name, v in zip("ghs", (g, h, s), strict=True)}
    vectors["u"] = vectors["h"] - vectors["g"]
    terms = {a + b: vectors[a] * vectors[b] for a, b in ("gg", "hh", "gu", "su", "uu", "gs", "sh")}
    dots = {name: products.sum() for name, products in terms.items()}
    with np.errstate(all="ignore"):
        value = RULES[rule](dots)
        if not np.isfinite(value):
            return 0.0, 0.0
        bound = 0.0
        for name, products in terms.items():
            error = DOT_ERROR * np.abs(products).sum()
            if name == DENOMINATORS.get(rule, "su") and abs(dots[name]) <= error:
                return value, np.inf  # rounding can take the denominator through zero
            moved = (RULES[rule](dots | {name: dots[name] + e}) for e in (error, -error))
            bound += max(abs(other - value) for other in moved)
    return value, bound
