"""The analyses of the ACG and CR papers, on any model."""

from collections.abc import Callable

from robfast.studies import acg, cr
from robfast.studies.figures import StudyResult
from robfast.studies.lab import Lab

# Each with its default number of images, which takes a few minutes on a small model.
STUDIES: dict[str, tuple[Callable[[Lab], StudyResult], int]] = {
    "diversity": (acg.diversity, 1000),
    "targets": (acg.targets, 1000),
    "beta": (acg.beta, 150),
    "switch": (acg.switch, 100),
    "restarts": (acg.restarts, 80),
    "relaxation": (cr.relaxation, 1000),
    "overlap": (cr.overlap, 150),
    "components": (cr.components, 150),
}
