"""FAB-T's place in a cascade (Croce and Hein, ICML 2020). engine/fab.py runs it."""

from dataclasses import dataclass

from robfast.attacks.run import Attack, Sample, Search
from robfast.core.settings import check_counts


@dataclass(frozen=True, kw_only=True)
class FAB(Attack):
    steps: int = 100
    targets: int = 9

    def __post_init__(self) -> None:
        check_counts(steps=self.steps, targets=self.targets)

    @property
    def name(self) -> str:
        return "fab-t"

    def search(self, sample: Sample) -> Search:
        raise TypeError("FAB-T works on whole batches, outside the engine")
