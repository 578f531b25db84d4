"""The studies by name, each with a number of images that takes a few minutes on a small model."""

from collections.abc import Callable

from robfast.studies import ablations, paths, relaxation
from robfast.studies.findings import Findings
from robfast.studies.lab import Lab

STUDIES: dict[str, tuple[Callable[[Lab], Findings], int]] = {
    "diversity": (paths.diversity, 1000),
    "targets": (paths.targets, 1000),
    "beta": (ablations.beta, 150),
    "switch": (ablations.switch, 100),
    "restarts": (ablations.restarts, 80),
    "relaxation": (relaxation.relaxation, 1000),
    "overlap": (relaxation.overlap, 150),
    "components": (relaxation.components, 150),
}
