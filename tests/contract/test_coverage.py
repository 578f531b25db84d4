"""Whoever adds a task, a threat or an entry point must give it its rows in the contract."""

from robfast.core.norms import THREATS
from tests.contract.jobs import ALL_TASKS, ENTRY_POINTS, TASK_EXAMPLES, THREAT_EXAMPLES

GUARANTEES = {
    "points": "Returned points are allowed by the threat",
    "checks": "The model is checked",
    "as_found": "The model is left as found",
    "hidden_gradient": "A hidden gradient is attacked, or else reported",
    "monotony": "More effort, a larger radius or an earlier result never gives a weaker figure",
    "interruption": "Finished samples survive Ctrl-C and a kill",
    "folder": "A folder notices another model, other data and damage",
    "limits": "Input past a limit is refused before memory is taken",
    "rows": "Only like figures share a row, and names stay text",
}
NO_FIGURE = dict.fromkeys(GUARANTEES, "it gives no figure of robustness, and stores nothing")
# Why each of the other cells cannot apply.
EXEMPT = {
    "evaluate": {},
    "curve": {"rows": "a board has no curves"},
    "perturb": {
        "checks": "it gives no verdict, and a model in training may depend on its batch",
        "monotony": "it gives no figure",
        "interruption": "it takes one batch, and stores nothing",
        "folder": "it stores nothing",
        "limits": "it keeps nothing but the batch that the caller already holds",
        "rows": "it gives no figure",
    },
    "corruptions": {
        "points": "it makes none",
        "hidden_gradient": "it takes no gradient",
        "monotony": "it has no effort or radius",
    },
    "verify": {
        "hidden_gradient": "it takes no gradient",
        "monotony": "it attacks nothing",
        "interruption": "it stores nothing",
        "rows": "it writes no table",
    },
    "audit": {"rows": "it is of one result, and a table shows it in that result's row"},
    "profile": NO_FIGURE,
}


def test_every_task_and_threat_has_an_example():
    assert set(TASK_EXAMPLES) == set(ALL_TASKS)
    assert set(THREAT_EXAMPLES) == set(THREATS)


def test_every_entry_point_has_each_guarantee_or_a_reason():
    from tests.contract import test_audit  # noqa: F401, since it adds its cells to TESTED
    from tests.contract.test_guarantees import TESTED

    assert set(EXEMPT) == set(ENTRY_POINTS)
    for entry_point, exempt in EXEMPT.items():
        tested = {name for name, entry_points in TESTED.items() if entry_point in entry_points}
        assert tested == GUARANTEES.keys() - exempt.keys(), entry_point
