"""Boards that a release wrote open, and take further models."""

from pathlib import Path

import pytest

from tests.reports import stored_boards
from tests.reports.stored_boards import BOARDS, PROJECT, RELEASED, rows_of

pytestmark = pytest.mark.slow


@pytest.fixture
def released(run):
    """Puts a board into a project with its models and data, and returns its rows."""
    stored_boards.write_project(Path.cwd())

    def unpack(name):
        stored_boards.copy_board(RELEASED / name, Path(name), PROJECT, Path.cwd())
        return rows_of(RELEASED / name, name)

    return unpack


def assert_has(rows, released_row):
    """A row may gain keys, and its rank depends on the others."""
    figures = {key: value for key, value in released_row.items() if key != "rank"}
    assert figures in [{key: row[key] for key in figures} for row in rows]


@pytest.mark.parametrize("name", ["classes", "regression", "corruptions"])
def test_a_board_is_reported_with_its_figures(run, released, name):
    (row,) = released(name)
    Path(name, stored_boards.REPORTS[name]).unlink()
    assert run(f"report {name}")[0] == 0
    assert_has(rows_of(Path(name), name), row)


@pytest.mark.parametrize("name", ["classes", "regression", "paper"])
def test_a_board_keeps_its_work_and_takes_another_model(run, released, name):
    (row,) = released(name)
    logs = {path: path.read_bytes() for path in Path(name).rglob("records-*")}
    status, _, errors = run(f"{BOARDS[name]} nets.py:first nets.py:second --out {name}")
    assert status == 0, errors
    assert len(rows_of(Path(name), name)) == 2
    assert_has(rows_of(Path(name), name), row)
    assert {path: path.read_bytes() for path in Path(name).rglob("*first*/records-*")} == logs


def test_a_corruption_board_takes_another_model_and_measures_its_own_again(run, released):
    (row,) = released("corruptions")
    board = Path("corruptions")
    for model in ("second", "first"):
        assert run(f"{BOARDS['corruptions']} nets.py:{model} --out {board}")[0] == 0
        assert len(rows_of(board, "corruptions")) == 2
        assert_has(rows_of(board, "corruptions"), row)
    assert len(list(board.glob("*/job.json"))) == 2
