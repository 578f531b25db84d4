"""FAB-T's place in a cascade (Croce and Hein, ICML 2020). robfast/fab.py runs it."""

from dataclasses import dataclass

from robfast.attacks.run import Attack, Sample, Search


@dataclass(frozen=True)
class FAB(Attack):
    def search(self, sample: Sample) -> Search:
        raise TypeError("FAB-T works on whole batches, outside the engine")
