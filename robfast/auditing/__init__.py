"""`audit`: evidence for a result, from other attacks on random samples of its survivors."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from numbers import Real

import torch
from torch import nn

from robfast.auditing.bound import sample_for_width
from robfast.auditing.checks import Checks
from robfast.auditing.report import AuditReport, save
from robfast.auditing.runner import Runner
from robfast.auditing.same_model import check_same_model
from robfast.core.classification import Margin
from robfast.core.config import FolderName
from robfast.core.errors import InputError
from robfast.core.norms import THREATS
from robfast.core.record import Record
from robfast.core.settings import check_seed, check_whole, parse_device
from robfast.core.verdict import Model
from robfast.evaluation import as_folder, device_for
from robfast.model.borrowing import unwrapped
from robfast.results.result import Result
from robfast.results.verification import verify
from robfast.store.audits import (
    AUDIT_FOLDER,
    StoredAudit,
    share_right,
    subject_of,
    survivors_of,
)
from robfast.store.folder import Folder
from robfast.store.store import Store
from robfast.store.writers import rescue_folder

USUAL_BUDGET = 0.05
LEAST_SAMPLE = 5  # under the usual budget


@dataclass(frozen=True)
class AuditSize:
    """How many survivors AutoAttack gets."""

    width: float | None = None
    budget: float | None = None

    def __post_init__(self) -> None:
        width: object = self.width
        budget: object = self.budget
        if width is not None and budget is not None:
            raise InputError("an audit's width decides its budget; give one of the two")
        if width is not None and not (isinstance(width, Real) and 0 <= float(width) <= 100):
            raise InputError(
                f"an audit's width is in points of accuracy, from 0 to 100, not {width!r}"
            )
        if budget is not None and not (isinstance(budget, Real) and 0 < float(budget) <= 1):
            raise InputError(
                "an audit's budget is a share of a whole AutoAttack, above 0 and at most 1, "
                f"not {budget!r}"
            )

    def sample(self, store: Store) -> int:
        survivors = len(survivors_of(store.records))
        if self.width == 0:
            wanted = survivors
        elif self.width is not None:
            wanted = sample_for_width(self.width * store.spec.n / 100, survivors, store.is_random)
        elif self.budget is not None:
            wanted = math.ceil(self.budget * survivors)
        else:
            wanted = max(math.ceil(USUAL_BUDGET * survivors), LEAST_SAMPLE)
        return min(wanted, survivors)


def can_be_stored(store: Store, model: Model) -> bool:
    has_own_code = type(store.threat) not in THREATS.values() or store.objective.stored() is None
    return not has_own_code and (isinstance(model, nn.Module) or not store.is_random)


def check_found(runner: Runner, found: dict[int, Record]) -> None:
    """Once more, in plain PyTorch and against the result's own images."""
    store = runner.store
    examples = {i: r.adversarial for i, r in found.items() if r.adversarial is not None}
    if not examples:
        return
    with runner.opened(runner.source, store.threat, store.objective) as judge:
        failures = verify(judge, sorted(examples), store.threat, examples, found).failures
    if failures:
        index, why = min(failures.items())
        raise InputError(f"the audit's example of sample {index} {why}; has the model changed?")


def is_repeated(earlier: StoredAudit, store: Store, size: AuditSize, seed: int) -> bool:
    """Whether this very audit has run, and the result has its examples. Its jobs cannot be resumed
    then, since the survivors have changed."""
    is_added = earlier.found and not any(store.records[index].robust for index in earlier.found)
    asked = earlier.width, earlier.budget, earlier.seed
    return bool(is_added) and asked == (size.width, size.budget, seed)


def run_audit(result: Result, runner: Runner, size: AuditSize, seed: int) -> AuditReport:
    store = runner.store
    with runner.opened(runner.source, store.threat, store.objective) as judge:
        check_same_model(store, judge)
        checks = Checks(runner, judge, size.sample(store))
    if store.audit and is_repeated(store.audit, store, size, seed):
        return AuditReport(store.audit, result, [])
    rows = checks.rows()
    found = checks.found
    check_found(runner, found)
    audit = StoredAudit(
        subject=subject_of(store.spec, survivors_of(store.records)),
        seed=seed,
        width=None if size.width is None else float(size.width),
        budget=None if size.budget is None else float(size.budget),
        n=store.spec.n,
        robust_accuracy=sum(map(share_right, store.records.values())) / store.spec.n,
        is_random=store.is_random,
        bound=checks.bound,
        rows=rows,
        found=sorted(found),
        passes=runner.passes,
    )
    return AuditReport(audit, result, list(found.values()))


def audit(
    result: Result,
    model: Model,
    *,
    width: float | None = None,
    budget: float | None = None,
    seed: int = 0,
    out: FolderName | None = None,
    device: torch.device | str | None = None,
    batch_size: int | None = None,
    progress: bool = False,
) -> AuditReport:
    """Bound what AutoAttack would report, and run the usual sanity checks on a result.

    From then on, `result.methods()` describes the audit too.

    Args:
        result: What `evaluate` or `load` returned.
        model: The model that was evaluated. Any other is refused.
        width: How many points of accuracy the bound may lie below the result, if AutoAttack breaks
            nothing. With 0 it attacks every survivor.
        budget: In place of a width, the share of the survivors that AutoAttack gets. That is about
            its share of a whole AutoAttack's cost. Default: 0.05, and at least five survivors.
        seed: The seed of the samples and the attacks.
        out: A folder for its jobs. Run the same audit again to resume. Default: `audit` in the
            result's folder, if it has one.
        device: Where to run. Default: the model's device.
        batch_size: How many images the model gets at once.
        progress: Show progress bars on standard error.
    """
    if not isinstance(result, Result):
        raise InputError(
            f"an audit takes what `evaluate` returns, not a {type(result).__name__}; "
            "for its folder, give robfast.load(folder)"
        )
    size = AuditSize(width, budget)
    seed = check_seed(seed)
    if batch_size is not None:
        batch_size = check_whole("batch_size", batch_size, 1, 2**20)
    store = result._store
    if isinstance(store.objective, Margin) and store.objective.function is None:
        raise InputError(
            "a results folder does not keep the code of your margin",
            "audit the result of an evaluation that has no folder",
        )
    folder = as_folder("out", out)
    if folder is None and isinstance(store, Folder):
        folder = store.path / AUDIT_FOLDER
    model = unwrapped(model)
    source = result._source()
    runner = Runner(
        store=store,
        source=source,
        model=model,
        device=device_for(model, source) if device is None else parse_device(device),
        batch_size=batch_size,
        shows_progress=progress,
        # New survivors get new samples. The old ones, less what fell, would not be random.
        key=f"{seed} {subject_of(store.spec, survivors_of(store.records))}",
        out=folder,
    )
    with ExitStack() as stack:
        if folder is None and can_be_stored(store, model):
            runner.out = stack.enter_context(rescue_folder("give it to `audit` as out"))
        report = run_audit(result, runner, size, seed)
    if folder:
        save(report._audit, folder)
    store.audit = report._audit
    return report
