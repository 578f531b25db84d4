"""Work that a folder holds already: this job's own, to resume, or an earlier result's."""

import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from robfast.attacks.run import Attack
from robfast.core.errors import InputError
from robfast.core.record import Note, Record
from robfast.core.workers import Workers
from robfast.model.fingerprint import changed_attributes, has_same_gradient, is_same_surrogate
from robfast.model.judge import Judge
from robfast.results.folder import Folder
from robfast.results.identity import differences, joint_revision
from robfast.results.verification import another_model, unsettled

SPOT_CHECKS = 16  # stored examples lie at the boundary, where a small change to a model shows


def check_resumable(
    folder: Folder,
    identity: dict[str, Any],
    model: Judge,
    attacks: Sequence[Attack],
    command: str,
) -> None:
    path, theirs = folder.path, folder.identity
    keys = identity.keys() - {"revision", "draws"}
    if changed := differences(identity, theirs, filter(keys.__contains__, identity)):
        raise InputError(f"{path} holds another job ({changed}); choose another folder")
    ids = islice(folder.examples, SPOT_CHECKS) if folder.fingerprint else sorted(folder.records)
    unsettled(folder, ids, model)
    if (
        model.surrogate
        and "surrogate" in folder.header
        and not is_same_surrogate(model.surrogate, folder.threat, folder.header["surrogate"])
    ):
        raise InputError(
            f"{path} was made with another surrogate: its outputs or its gradient differ. To "
            "attack its survivors with this one, give it as survivors_of (--from), with a new out"
        )
    if identity["draws"] != theirs.get("draws"):
        raise InputError(
            f"{path} did not average over the same number of draws; choose another folder"
        )
    if changes := changed_attributes(model, folder.header.get("attributes") or {}):
        raise another_model(folder, changes[0])
    slopes = folder.header.get("slopes")
    if folder.fact("has_slope") == (not model.gradient.has_slope) or (
        slopes and not has_same_gradient(model, folder.threat, slopes)
    ):
        raise InputError(
            f"{path} was made with a model whose gradient differs. To attack its survivors with "
            "this one, give it as survivors_of (--from), with a new out"
        )
    if identity["revision"] == theirs["revision"] or folder.is_finished:
        return
    if theirs["revision"] == joint_revision(attack.previous_revision for attack in attacks):
        count = len(folder.records)
        print(
            f"note: {count} finished samples had an earlier revision of the attack", file=sys.stderr
        )
    else:
        old, new = str(path.resolve()), f"{path.resolve()}-continued"
        options = shlex.join(["--from", old, "--out", new])
        python = f"run the same job with survivors_of={old!r}, out={new!r} ({options})"
        raise InputError(
            f"{path} was begun with another revision of the attack. To keep its work, "
            + (f"run: {command} {options}" if command else python)
        )


class EarlierResult:
    """A stage: an earlier result's successes stand, once the present model has confirmed them."""

    def __init__(
        self,
        path: Path,
        identity: dict[str, Any],
        model: Judge,
        workers: Workers,
    ) -> None:
        self.folder = folder = Folder(path)
        self.keeps_images, self.workers, theirs = identity["images"], workers, folder.identity
        if theirs["norm"] != identity["norm"]:
            raise InputError(
                f"{path} holds examples of the threat {theirs['norm']}, which do not count for "
                f"{identity['norm']}; evaluate each threat alone, and count the samples that "
                "survive both with `a.robust & b.robust`, or with `robfast paper --threats`"
            )
        if changed := differences(identity, theirs, ("goal", "region", "bounds")):
            raise InputError(
                f"{path} is of another goal or threat ({changed}); match it, or start afresh"
            )
        if changed := differences(identity, theirs, ("weights", "data", "mean", "std")):
            raise InputError(f"{path} is of another model or other data ({changed})")
        if folder.facts and (folder.fact("access") == "labels") != (model.access == "labels"):
            raise InputError(
                f'only one of {path} and this job has access="labels", so their models cannot be '
                "compared; evaluate afresh, and combine the two with `a.robust & b.robust`"
            )
        if theirs["eps"] > identity["eps"]:
            raise InputError(
                f"{path} has the larger eps {theirs['eps']:g}, so its successes do not count"
            )
        if self.keeps_images and not theirs["images"]:
            raise InputError(f"{path} has no adversarial images, so leave them out here too")
        # With a fingerprint, the survivors can wait for the clean pass.
        ids = sorted(i for i, r in folder.records.items() if not (r.robust and folder.fingerprint))
        shares = workers.gather(lambda: unsettled(folder, workers.share(ids), model))
        self.unsettled = set[int]().union(*shares)
        if not folder.is_finished and workers.rank == 0:
            done = f"{len(folder.records)} of {folder.count}"
            print(f"note: {path} has {done} samples; the rest start afresh", file=sys.stderr)

    def continued(self, fresh: Record) -> Record:
        if fresh.id in self.unsettled or (earlier := self.folder.records.get(fresh.id)) is None:
            return fresh
        notes = earlier.notes - {
            Note.CLOSE,
            Note.AUDITED,
            Note.AUDIT_SURVIVED,
        }  # of the earlier attack
        return replace(earlier, label=fresh.label, notes=notes)

    def __call__(self, records: Iterable[Record]) -> Iterator[list[Record]]:
        continued = list(map(self.continued, records))
        yield [record for record in continued if record.robust]
        for record in self.workers.share([record for record in continued if not record.robust]):
            if record.broken and self.keeps_images:
                record.adversarial = self.folder.examples[record.id]
            yield [record]
