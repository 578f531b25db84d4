"""The C++ keeps to what GCC 8 has."""

import re
from pathlib import Path

SOURCES = [p for p in (Path(__file__).parents[2] / "csrc").rglob("*") if p.suffix in (".h", ".cpp")]
BUILTINS = {"cpu_supports", "inff", "prefetch"}
HEADERS = {
    *("algorithm", "array", "cmath", "cstddef", "cstdint", "cstdlib", "cstring", "deque", "limits"),
    *("memory", "new", "stdexcept", "string", "utility", "vector"),
}


def test_every_builtin_and_header_is_known_to_be_in_gcc_8():
    """Before adding to either list, build with CXX set to GCC 8."""
    text = "".join(path.read_text() for path in SOURCES)
    assert set(re.findall(r"__builtin_(\w+)", text)) == BUILTINS
    assert set(re.findall(r"#include <(\w+)>", text)) <= HEADERS
