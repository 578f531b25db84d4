"""What RobustBench asks for in an external evaluation of one of its models."""

from pathlib import Path

from robfast.catalog.entry import read_entry
from robfast.catalog.published import SAMPLES
from robfast.core.classification import WRONG_CLASS
from robfast.core.errors import InputError, writing
from robfast.core.norms import parse_eps
from robfast.core.notes import note
from robfast.data.recipe import DataRecipe
from robfast.results.export import write_tensor
from robfast.results.result import result_of
from robfast.results.stored import source_of
from robfast.store.folder import Folder, at_one_radius


def write_submission(folder: Folder, data: DataRecipe) -> list[Path]:
    entry = read_entry(at_one_radius(folder.path).path)
    member = entry.model.member if entry else None
    if entry is None or member is None:
        raise InputError(
            f"{folder.path} is not of a RobustBench model; evaluate one by its name, from "
            "`robfast models`. A new model's own entry needs standard AutoAttack"
        )
    threat = folder.threat
    count = SAMPLES[member.dataset]
    required = count, member.norm, parse_eps(member.eps)
    is_theirs = (folder.count, threat.norm, threat.eps) == required
    is_plain = folder.objective is WRONG_CLASS and not threat.region
    if not (is_theirs and is_plain) or entry.published.best_known is None:
        raise InputError(
            f"RobustBench takes {member.name}'s own weights, on all {count:,} images at "
            f"ε = {member.eps}; evaluate it with no option for weights, samples, threat or goal"
        )
    source = source_of(folder, data)
    result = result_of(folder, lambda: source)
    accuracy = 100 * result.robust_accuracy
    best = entry.published.best_known
    fields = {
        "Model id": f"`{member.name}`",
        "Leaderboard": f"{member.dataset}, {member.norm}, eps = {member.eps}",
        "Clean accuracy": f"{100 * result.clean_accuracy:.2f}%",
        "Robust accuracy": f"{accuracy:.2f}% (best known: {best:.2f}%)",
        "Adversarial examples": f"`adversarial.pt`, float32 of shape {[count, *folder.shape]}",
    }
    lines = ["# External evaluation", "", *(f"- {name}: {text}" for name, text in fields.items())]
    text, tensor = (folder.path / "robustbench" / name for name in ("issue.md", "adversarial.pt"))
    with writing(text.parent):
        text.parent.mkdir(exist_ok=True)
        write_tensor(tensor, source, folder.examples)
        text.write_text("\n".join([*lines, "", "## Method", "", result.methods()]), "utf-8")
    if round(accuracy, 2) >= best:
        note(f"{accuracy:.2f}% is not below the best known {best:.2f}%")
    return [text, tensor]
