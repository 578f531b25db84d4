"""Collects each benchmark's figures, and prints them as tables after pytest-benchmark's own."""

from collections import defaultdict

import pytest
import torch

from benchmarks.tables import markdown

TABLES = defaultdict(dict)


@pytest.fixture
def report(request):
    """report(row, column=value, …)."""

    def add(row, **figures):
        TABLES[request.node.originalname].setdefault(row, {}).update(figures)
        if "benchmark" in request.fixturenames:
            request.getfixturevalue("benchmark").extra_info.update(figures)

    return add


def pytest_terminal_summary(terminalreporter):
    for title, rows in TABLES.items():
        terminalreporter.section(f"{title}, {torch.get_num_threads()} threads")
        terminalreporter.write_line(markdown(rows))
