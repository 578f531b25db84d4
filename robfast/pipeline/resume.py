"""Whether a folder holds this very job, so that its finished samples stand."""

from itertools import islice

from robfast.core.errors import InputError
from robfast.core.job_spec import JobSpec
from robfast.core.notes import note
from robfast.model.fingerprint import changed_attributes, has_same_gradient, is_same_surrogate
from robfast.model.judge import Judge
from robfast.results.identity import differences
from robfast.results.verification import another_model, check_records
from robfast.store.folder import Folder

SPOT_CHECKS = 16  # stored examples lie at the boundary, where a small change to a model shows
GO_ON = "To attack its survivors with this one, give it as survivors_of (--from), with a new out"


def another_search(cause: str) -> InputError:
    return InputError(
        cause,
        "choose another folder",
        in_python="attack its survivors by giving it as survivors_of, with a new out",
        on_command_line="attack its survivors by giving it as --from, with a new --out",
    )


def check_resumable(folder: Folder, spec: JobSpec, judge: Judge) -> None:
    # These two come last: a difference in them may only be a sign of another model.
    fields = [name for name in JobSpec.__struct_fields__ if name not in ("draws", "revision")]
    changes = differences(spec, folder.spec, fields)
    if changes:
        raise InputError(f"{folder.path} holds another job ({changes}); choose another folder")
    check_model(folder, judge)
    check_gradients(folder, judge)
    if spec.draws != folder.spec.draws:
        raise InputError(
            f"{folder.path} did not average over the same number of draws; choose another folder"
        )
    check_revision(folder, spec)


def check_model(folder: Folder, judge: Judge) -> None:
    changes = changed_attributes(judge, folder.fingerprints.attributes)
    if changes:
        raise another_model(folder, changes[0])
    if folder.fingerprints.model:
        check_records(folder, islice(folder.examples, SPOT_CHECKS), judge)
    else:
        check_records(folder, sorted(folder.records), judge)


def check_gradients(folder: Folder, judge: Judge) -> None:
    """Another gradient would have made another search of the finished samples."""
    stored = folder.fingerprints
    fingerprints = [stored.surrogate] if stored.surrogate else stored.transfers_from
    surrogates = zip(judge.surrogates, fingerprints, strict=False)  # older folders have none
    if not all(is_same_surrogate(now, folder.threat, then) for now, then in surrogates):
        raise another_search(
            f"{folder.path} was made with another surrogate: its outputs or its gradient differ"
        )
    had_slope = folder.latest.has_slope if folder.facts else None
    is_same = had_slope is None or had_slope == judge.gradient.has_slope
    if is_same and stored.slopes:
        is_same = has_same_gradient(judge, folder.threat, stored.slopes)
    if not is_same:
        raise another_search(f"{folder.path} was made with a model whose gradient differs")


def check_revision(folder: Folder, spec: JobSpec) -> None:
    """robfast's attacks take over from their other revisions, and each worker's facts say which
    one it ran. The caller's own attack may have changed in any way."""
    if all(facts.revision == spec.revision for facts in folder.facts):
        return
    if not folder.is_finished and any(attack.kind is None for attack in spec.attacks):
        raise another_search(f"{folder.path} was begun with another revision of the attack")
    note(f"{folder.path} has samples that another revision of the attack finished. {GO_ON}")
