"""Notices damage to a folder's files, before anything rests on what they say."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import NoneType
from typing import Any

from robfast.core.errors import InputError, RobfastError, first_line

# A form is a type, a value, a list of one form, a dictionary of forms, or a tuple of alternatives.
ABSENT = object()
NUMBER = int, float
LACKING = NoneType, ABSENT
OUTPUTS = {"classes": [[int]], "outputs": [[NUMBER]], "eps": (*NUMBER, ABSENT)}
ELEMENTS = list, NoneType
IDENTITY = {
    **{"norm": str, "eps": NUMBER, "attacks": [str], "seed": int, "goal": (str, dict)},
    **dict.fromkeys(("mean", "std", "bounds"), ([NUMBER], NoneType)),
    **{"weights": (str, NoneType), "data": str, "n": int, "shape": [int], "revision": int},
    **{"images": bool, "surrogate": (str, *LACKING), "survivors_of": (dict, NoneType)},
    "region": (
        {"radii": ELEMENTS, "low": ELEMENTS, "high": ELEMENTS, "levels": (int, NoneType)},
        *LACKING,
    ),
}
FINGERPRINTS = {
    "fingerprint": (OUTPUTS, *LACKING),
    "margins": ([NUMBER], *LACKING),
    "slopes": ([[NUMBER]], *LACKING),
    "attributes": (dict, *LACKING),
    "surrogate": ({**OUTPUTS, "slopes": [[NUMBER]]}, *LACKING),
}
FACTS = {
    **{"robfast": str, "invocation": str, "seconds": NUMBER, "overhead": [int]},
    **{"random_model": bool, "batch_size": int, "tuning": str, "classes": (int, *LACKING)},
    **dict.fromkeys(("attack_names", "bridges"), ([str], ABSENT)),
    **dict.fromkeys(("visible_share", "turned_pictures"), (*NUMBER, ABSENT)),
    "gradient_error": (str, *LACKING),
}
RECORD = {
    **dict.fromkeys(("id", "label", "forwards", "backwards"), int),
    **dict.fromkeys(("example", "checksum"), (int, ABSENT)),
    **{"verdict": ("wrong", "robust", "broken", "thin"), "attack": (str, NoneType)},
    **{"target": (int, NoneType), "margin": NUMBER, "had_slope": (bool, NoneType), "notes": [str]},
    **{"distance": (*NUMBER, ABSENT), "hits": ([str], ABSENT), "measured": (list, ABSENT)},
}


def fits(value: Any, form: Any) -> bool:
    if isinstance(form, tuple):
        return any(fits(value, one) for one in form)
    if isinstance(form, list):
        return isinstance(value, list | tuple) and all(fits(part, form[0]) for part in value)
    if isinstance(form, dict):
        return isinstance(value, dict) and all(fits(value.get(k, ABSENT), form[k]) for k in form)
    return type(value) is form or bool(value == form)


def check_keys(content: Any, forms: Mapping[str, Any]) -> None:
    """Keys that it does not know may be a later release's."""
    for key, form in forms.items():
        if not fits(content.get(key, ABSENT), form):
            raise ValueError(f"its {key!r} is {'malformed' if key in content else 'missing'}")


@contextmanager
def reading(path: Path, fix: str = "remove it and run the job again") -> Iterator[None]:
    try:
        yield
    except OSError as error:  # says nothing of the file's content
        raise RobfastError(f"cannot read {path}: {error}; mend that and try again") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        what = f"at the key {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is damaged ({what}); {fix}") from None
