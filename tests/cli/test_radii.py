import pytest

from robfast import InputError
from robfast.cli.radii import parse_radii, parse_threats
from robfast.core.threat import UNIT


@pytest.mark.parametrize("text", ["1,8/255", "1,2,4/255", "0.5,1/255", "8/255,1", "0,03,0,06"])
def test_an_ambiguous_list_is_refused(text):
    for parse in (lambda: parse_threats([f"Linf:{text}"]), lambda: parse_radii(text, UNIT, "Linf")):
        with pytest.raises(InputError, match="write"):
            parse()


@pytest.mark.parametrize("between", [",", ";", " ", "\t", "\r\n", ",,", " , "])
def test_any_separator(between):
    parts = ["0.01", "8/255", "l2:36/255", "1", ""]
    threats = [("Linf", "0.01"), ("Linf", "8/255"), ("L2", "36/255"), ("L2", "1")]
    assert parse_threats([between.join(parts)]) == threats
    assert parse_radii(between.join(["0", "4/255", "1/1"]), UNIT, "Linf") == [0, 4 / 255, 1]
