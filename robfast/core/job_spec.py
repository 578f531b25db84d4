"""What job is this? A results folder resumes only the job whose spec it holds."""

from typing import Any

from msgspec import Struct, field, structs

from robfast.core.budget import Budget
from robfast.core.classification import stored_objective
from robfast.core.norms import THREATS, parse_bounds
from robfast.core.objective import Objective
from robfast.core.region import stored_region
from robfast.core.settings import Normalisation, parse_normalisation
from robfast.core.threat import Threat


class StoredAttack(Struct, frozen=True):
    text: str  # its repr, by which two attacks are compared
    kind: str | None = None  # the name of its class; None for the caller's own attack
    settings: dict[str, Any] = {}


class StoredRegion(Struct, frozen=True):
    """A `Region`, with nested lists for its tensors."""

    radii: list[Any] | None
    low: list[Any] | None
    high: list[Any] | None
    levels: int | None


class JobSpec(Struct, frozen=True, kw_only=True):
    norm: str
    eps: int | float
    region: StoredRegion | None
    bounds: tuple[float, ...] | None  # None for [0, 1]
    goal: str | dict[str, Any]  # as `Objective.stored` gives it
    # Each example is then the closest found, and eps is only the largest radius searched.
    is_curve: bool = field(name="curve")

    attacks: tuple[StoredAttack, ...]
    revision: int  # of the attacks that began the job; `Facts` has that of each invocation
    seed: int
    draws: int | None  # of a random model, in each pass
    passes: int | None = None  # the caller's limit for each sample of a random model
    final_draws: int | None = None  # the caller's

    # Digests take time, so a job that touches no folder has None for `weights` and "" for `data`.
    weights: str | None  # None for a function
    surrogate: str | None  # of several, with commas between
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    data: str
    n: int
    shape: tuple[int, ...]  # with the channels first, as are the region and the examples
    channels_last: bool = False  # as the model takes them

    keeps_images: bool = field(name="images")
    survivors_of: "JobSpec | None"

    @property
    def is_transfer(self) -> bool:
        """Whether all its examples were made on surrogates alone, an earlier result's too."""
        is_own = all(attack.kind == "Transfer" for attack in self.attacks)
        return is_own and (self.survivors_of is None or self.survivors_of.is_transfer)

    def threat(self) -> Threat:
        region = stored_region(structs.asdict(self.region)) if self.region else None
        return THREATS[self.norm](self.eps, parse_bounds(self.bounds), region)

    def budget(self) -> Budget:
        return Budget(self.passes, self.final_draws)

    def objective(self) -> Objective | None:
        """None if it is the caller's own, or of a later release."""
        return stored_objective(self.goal, self.n)

    def normalisation(self) -> Normalisation | None:
        return parse_normalisation(self.mean, self.std)
