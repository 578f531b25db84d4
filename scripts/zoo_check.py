"""Sends the smallest member of each of the zoo's architecture classes, and each awkward member,
through a short tuned evaluation: python -m scripts.zoo_check [PATTERN ...]

Weights are random, and saved where RobustBench keeps the real ones. Nothing is downloaded.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

import robfast
from robfast.catalog import published, timm_hub, zoo
from robfast.catalog.published import Member
from robfast.core.errors import InputError, one_line, require_extra
from robfast.core.norms import parse_eps
from robfast.data.vision import torchvision

AWKWARD = ("*MixedNUTS", "*MeanSparse*", "Kang2021*", "Chen2020Adv*", "Pang2020*", "Peng2023*")
TUNING = "channels-last+native"


@zoo.building()
def architecture(member: Member) -> Any:
    listing = zoo.listing(member)
    if listing["gdrive_id"] is None:
        return require_extra("timm", "timm", "the zoo").create_model(zoo.timm_name(member))
    return listing["model"]() if listing["gdrive_id"] else torchvision().models.resnet50()


def representatives() -> list[Member]:
    """Two members are of one class if they are made of the same kinds of module."""
    smallest: dict[frozenset[type], tuple[int, Member]] = {}
    zoo.package()  # its imports make constants, which must not be on the meta device
    chosen = [member for pattern in AWKWARD for member in published.matching(pattern, None)]
    for member in published.zoo().values():
        if member not in chosen:
            try:
                with torch.device("meta"):  # no weights are drawn
                    model = architecture(member)
            except RuntimeError:
                model = architecture(member)
            kinds = frozenset(type(module) for module in model.modules())
            size = sum(parameter.numel() for parameter in model.parameters()), member
            smallest[kinds] = min(smallest.get(kinds, size), size)
    return [member for _, member in smallest.values()] + chosen


def checkpoints(member: Member, model: Any) -> Iterator[list[Any]]:
    """Contents for the member's files. The package strips "model." from some members' keys."""
    if member.name.startswith("Bai2023"):
        mixed = model.comp_model
        last = {"model": mixed.policy_net.state_dict(), "bn": mixed.bn.state_dict()}
        yield [*(part.state_dict() for part in mixed.models), last]
    elif member.name.startswith("Bai2024"):
        robust = model.rob_model.model if member.dataset == "imagenet" else model.rob_model
        yield [model.std_model.state_dict(), robust.state_dict()]
    elif len(zoo.drive_files(member, Path())) > 1:
        yield [part.state_dict() for part in model.models]
    elif member.name.startswith("Andriushchenko"):
        yield [{"last": model.state_dict()}]
    else:
        state: dict[str, Tensor] = model.state_dict()
        for prefix in ("module.", "module.model."):
            yield [{"state_dict": {prefix + key: value for key, value in state.items()}}]


def loaded(member: Member, folder: Path) -> nn.Module:
    model, files = architecture(member), list(zoo.drive_files(member, folder))
    if not files:  # torch's hub has them
        is_timm = zoo.listing(member)["gdrive_id"] is None
        weights = torchvision().models.ResNet50_Weights.IMAGENET1K_V1
        url = (timm_hub.settings(zoo.timm_name(member)) if is_timm else weights).url
        torch.hub.set_dir(folder)
        (path := folder / "checkpoints" / url.rpartition("/")[2]).parent.mkdir()
        torch.save(getattr(model, "model", model).state_dict(), path)
        return zoo.load(member, folder, None)
    files[0].parent.mkdir(parents=True)
    for contents in checkpoints(member, model):
        for path, content in zip(files, contents, strict=True):
            torch.save(content, path)
        try:
            return zoo.load(member, folder, None)
        except InputError as error:
            failure = error
    raise failure


def check(member: Member) -> str:
    torch.manual_seed(0)
    with TemporaryDirectory() as folder:
        model, sizing = loaded(member, Path(folder)), zoo.sizing(member)
    side = sizing.crop or sizing.resize or 32
    images = torch.rand(2, 3, side, side)
    with torch.no_grad():
        labels = model(images).argmax(1)
    eps, attack = parse_eps(member.eps), robfast.APGD(steps=2, loss="margin")
    result = robfast.evaluate(model, images, labels, eps, attack, tune=TUNING, batch_size=2)
    if not (result.clean.all() and result.backwards.sum()):
        raise AssertionError("the attack did not run")
    return " ".join([f"ok, tuning {result.tuning}", *result.warnings])


def main(patterns: list[str]) -> int:
    named = [member for pattern in patterns for member in published.matching(pattern, None)]
    failures = 0
    with redirect_stdout(StringIO()):  # some architectures print
        for member in named or representatives():
            try:
                outcome = check(member)
            except Exception as error:
                outcome, failures = f"FAILED: {one_line(error)}", failures + 1
            print(f"{member.full_name}: {outcome}", file=sys.stderr)
            gc.collect()
    return failures


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
