import pickle

import numpy as np
import pytest

import robfast
from robfast.core.errors import InputError, PixelsOutOfRange, advising, one_line
from tests import toys


def too_bright():
    return PixelsOutOfRange(
        "too bright", "dim them", in_python="give bounds", on_command_line="give --bounds"
    )


def test_an_error_keeps_its_fields_between_processes():
    error = pickle.loads(pickle.dumps(too_bright()))
    assert (type(error), error.cause) == (PixelsOutOfRange, "too bright")
    assert str(error) == "too bright; dim them, or give bounds"
    assert one_line(error) == "too bright; dim them, or give --bounds"


def test_a_prefix_keeps_both_remedies():
    error = too_bright().prefixed("of the surrogate")
    assert one_line(error) == "of the surrogate: too bright; dim them, or give --bounds"


@pytest.mark.parametrize(
    ("remedies", "ending"), [({PixelsOutOfRange: "use inner"}, ", or use inner"), ({}, "")]
)
def test_the_innermost_entry_point_names_the_remedy(remedies, ending):
    outer = advising({PixelsOutOfRange: "use outer"})
    with pytest.raises(PixelsOutOfRange) as caught, outer, advising(remedies):
        raise too_bright()
    assert str(caught.value) == f"too bright; dim them{ending}"


def test_python_and_the_command_line_name_their_own_setting(run):
    model, images, labels, _ = toys.linear()
    with pytest.raises(InputError, match=r"range as bounds$"):
        robfast.evaluate(model, images * 3, labels)
    np.savez("bright.npz", images=images * 3, labels=labels)
    status, _, errors = run("evaluate mine.py:build --weights w.pt --data bright.npz")
    assert status == 1
    assert errors.endswith("range as --bounds\n")
