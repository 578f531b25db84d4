"""Finds the proxies that might stand for a model, from a traced pass. Plain networks have none."""

from collections.abc import Iterable, Iterator
from itertools import combinations, product
from pathlib import Path

import torch
from torch import Tensor, nn

from robfast.core.threat import Threat
from robfast.model.batching import is_out_of_memory
from robfast.model.bpda import LIBRARY_FOLDERS, THRESHOLDS, Bridging
from robfast.model.probing import FAILURES
from robfast.search.proxies.forms import Forms, Line, Proxy, majority_of, mean_of, with_gradients
from robfast.search.proxies.tracing import Head, Tracing
from robfast.search.search_model import SearchModel
from robfast.search.squash import is_affine

WIDTHS = 0.03, 0.1, 0.3  # of soft thresholds, as shares of the usual distance from one
MOST_MEMBERS = 32  # of an ensemble
MOST_PAIRED = 4  # with more members, no pair is tried alone
REGRESSION_ROWS = 512
MOST_REGRESSED = 2**16  # features
RIDGE = 0.01  # of the mean variance that a row explains


def first_few(places: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(places))
    more = f" and {len(distinct) - 3} more" if len(distinct) > 3 else ""
    return ", ".join(distinct[:3]) + more


def fitted_line(images: Tensor, entering: Tensor) -> tuple[Line, bool]:
    """The least-squares one for each channel, and whether it fits exactly."""
    axes = [0, *range(2, images.ndim)] if images.ndim > 2 else [0]
    x = images - images.mean(axes, keepdim=True)
    y = entering - entering.mean(axes, keepdim=True)
    slope = ((x * y).sum(axes, keepdim=True) / (x * x).sum(axes, keepdim=True)).nan_to_num(1, 1, 1)
    line = Line(slope, (entering - slope * images).mean(axes, keepdim=True))
    return line, bool((line(images) - entering).norm() <= 1e-3 * y.norm())


class Finder:
    def __init__(self, search: SearchModel, threat: Threat) -> None:
        self.search = search
        self.judge = search.judge
        self.threat = threat
        self.forms = Forms(self.judge.differentiable, self.judge.classes)
        pair = self.judge.probe.pair[: self.judge.probe.rows]
        self.images = self.noisy(pair, seed=0)  # many defences leave a clean image as it is
        self.tracing = Tracing(self.images, self.judge.classes)
        self.judge.passes.add(2)
        with torch.no_grad():
            self.outputs = self.tracing.run(self.judge.differentiable.logits, self.images.clone())

    def noisy(self, images: Tensor, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        signs = 2 * torch.randint(2, images.shape, generator=generator, device="cpu") - 1
        return self.threat.probes(images, signs.to(images.device))

    def place(self, head: Head) -> str:
        """Its line in the user's code, or else its layer's name."""
        model = self.judge.differentiable.model
        if head.site.file.startswith(LIBRARY_FOLDERS) and isinstance(model, nn.Module):
            for name, weight in model.named_parameters():
                if id(weight) == head.weights:
                    return f"layer {name.rpartition('.')[0]}"
        return f"{Path(head.site.file).name}:{head.site.line}"

    def proxies(self) -> Iterator[Proxy]:
        judge = self.judge
        if judge.surrogate:
            yield Proxy("the model's own gradient", judge.differentiable)
        elif self.is_plain_ensemble():
            return
        if judge.objective.has_classes:
            if judge.surrogate and self.search.exact.surrogate:
                yield Proxy("the surrogate's own scores", self.search.exact.surrogate.model)
            yield from self.of_heads()
            yield from self.of_features()
        yield from self.of_last_network()
        yield from self.of_thresholds()
        lacks_gradient = not judge.gradient.has_slope or self.search.visible_share < 1
        if lacks_gradient and isinstance(judge.user_model, nn.Module):
            yield Proxy("its own layers in training mode", self.forms.in_training_mode())

    def members(self) -> dict[int, Head]:
        """The first head of each network, by its number."""
        firsts: dict[object, int] = {}
        for number, head in enumerate(self.tracing.heads):
            if head.scores.shape[0] >= len(self.images):
                firsts.setdefault(head.weights or head.scores, number)
        numbers = list(firsts.values())[:MOST_MEMBERS]
        return {number: self.tracing.heads[number] for number in numbers}

    def is_searched_already(self, head: Head) -> bool:
        """Whether the search climbs these scores as it is."""
        if self.judge.surrogate:
            return False
        assert self.outputs is not None
        scores = head.scores[: len(self.images)]
        if is_affine(scores, self.outputs):
            return True
        if not (self.search.is_squashed and self.judge.gradient.has_slope):
            return False
        unsquashed = self.judge.outputs(self.images, self.search.unsquashed)
        self.judge.passes.add(2)
        return is_affine(scores, unsquashed[:, -self.judge.classes :])

    def shares_of_sum(self, heads: list[Head]) -> Tensor | None:
        """If the outputs are a weighted sum of these scores and have its whole gradient, how much
        each adds."""
        gradient = self.judge.gradient
        if gradient.may_be_partial or not gradient.has_slope or self.search.visible_share < 1:
            return None
        assert self.outputs is not None
        outputs = self.outputs.flatten().double().cpu()
        terms = [head.scores[: len(self.images)].flatten().double().cpu() for head in heads]
        if len(outputs) <= len(terms) + 1 or any(len(term) != len(outputs) for term in terms):
            return None
        table = torch.stack([*terms, torch.ones_like(outputs)], 1)
        if not (table.isfinite().all() and outputs.isfinite().all()):
            return None
        parts: Tensor = table * torch.linalg.lstsq(table, outputs[:, None], driver="gelsd")[0].T
        if (parts.sum(1) - outputs).std() > 1e-2 * outputs.std():
            return None
        return parts[:, :-1].std(0) / outputs.std()

    def is_plain_ensemble(self) -> bool:
        """Of several networks, or of one on several views of the image."""
        heads = self.tracing.heads
        shares = self.shares_of_sum(heads) if len(heads) > 1 else None
        return shares is not None and bool(shares.min() > 1e-3)

    def of_heads(self) -> Iterator[Proxy]:
        members = self.members()
        if len(members) == 1:
            ((number, head),) = members.items()
            if len(self.tracing.heads) > 1 or not self.is_searched_already(head):
                description = f"the first scores for each class, at {self.place(head)}"
                yield Proxy(description, self.forms.heads([number], lambda scores: scores[0]))
            return

        def scales(numbers: list[int]) -> Tensor:
            scores = [members[number].scores.nan_to_num(0, 0, 0) for number in numbers]
            spreads = [rows.std(1).mean() for rows in scores]
            return torch.stack(spreads).float() + 1e-12

        numbers = list(members)
        if not numbers or self.shares_of_sum(list(members.values())) is not None:
            return
        places = [self.place(head) for head in members.values()]
        where = f"the {len(numbers)} networks at {first_few(places)}"
        yield Proxy(f"the mean of {where}", self.forms.heads(numbers, mean_of(scales(numbers))))
        if len(numbers) > 2:
            majority = majority_of(scales(numbers))
            yield Proxy(f"a soft majority of {where}", self.forms.heads(numbers, majority))
        if len(numbers) <= MOST_PAIRED:
            size = 1 if len(numbers) == 2 else 2
            for chosen in combinations(range(len(numbers)), size):
                names = " and ".join(str(index + 1) for index in chosen)
                subset = [numbers[index] for index in chosen]
                scores = self.forms.heads(subset, mean_of(scales(subset)))
                yield Proxy(f"number {names} of {where}", scores)

    def of_last_network(self) -> Iterator[Proxy]:
        """If other steps come before it than a normalisation."""
        heads = self.tracing.heads
        origin = self.tracing.origins.get(id(self.outputs))
        if not heads and origin is None:
            return
        entry = origin[1] if origin else heads[-1].entry
        entering = self.tracing.entries[entry].float()
        if len(entering) != len(self.images):
            return
        line, is_exact = fitted_line(self.images, entering)
        if is_exact:
            return
        where = f"the last network, at {self.place(heads[-1])}," if heads else "the last network,"
        alone = self.forms.last_network(entry, line, sees_steps=False)
        yield Proxy(f"{where} without the steps before it", alone)
        behind = self.forms.last_network(entry, line, sees_steps=True)
        yield Proxy(f"{where} straight through the steps before it", behind)

    def of_thresholds(self) -> Iterator[Proxy]:
        everywhere = Bridging({}, WIDTHS[0])
        if self.judge.gradient.may_be_partial:
            self.judge.passes.add(1)
            with_gradients(lambda x: self.judge.differentiable.bridged(x, everywhere))(self.images)
        sites = [site for site in everywhere.met if site.operation in THRESHOLDS]
        if not sites:
            return
        where = first_few(map(str, sites))
        detached = [site for site in everywhere.met if site.operation == "detach"]
        choices = {"": list(everywhere.met)}
        if detached:  # its author may have cut a path whose gradient misleads
            choices = {
                "": [site for site in everywhere.met if site not in detached],
                f", and through {first_few(map(str, detached))}": list(everywhere.met),
            }
        for (more, bridged), width in product(choices.items(), WIDTHS):
            bridges = dict.fromkeys(bridged, width)
            slopes = self.forms.softened(bridges, softens_values=False)
            yield Proxy(f"slopes of width {width:g} for {where}{more}", slopes)
            soft = self.forms.softened(bridges, softens_values=True)
            yield Proxy(f"soft thresholds of width {width:g} for {where}{more}", soft)

    def of_features(self) -> Iterator[Proxy]:
        """The last that were ranked or left torch, if no network's scores came of them."""
        if not self.tracing.features:
            return
        number = len(self.tracing.features) - 1
        features = self.tracing.features[number]
        if features.votes is not None:
            for width in WIDTHS:
                scores = self.forms.soft_neighbours(number, width)
                yield Proxy(f"a soft vote of width {width:g} for {features.site}", scores)
        elif not self.tracing.heads and features.values.shape[1] <= MOST_REGRESSED:
            scores = self.forms.regression(number, *self.regressed(number))
            description = f"a linear fit from what reaches {features.site} to the outputs"
            yield Proxy(description, scores, is_fitted=True)

    def regressed(self, number: int) -> tuple[Tensor, Tensor]:
        """Ridge regression to the model's own answers, on the job's images and noisy copies."""
        judge = self.judge
        ids = [index % len(judge.source) for index in range(REGRESSION_ROWS)]
        inputs = []
        answers = []
        for row, (_, clean) in enumerate(judge.source.stream(ids)):
            image = self.noisy(clean[None].to(judge.device), seed=row)
            tracing = Tracing(image, judge.classes)
            with torch.no_grad():
                outputs = tracing.run(judge.differentiable.logits, image)
            assert outputs is not None
            inputs.append(tracing.features[number].values[0].double())
            answers.append(outputs[0].double().nan_to_num(0, 0, 0))
        judge.passes.add(len(ids))
        x = torch.stack(inputs)
        y = torch.stack(answers)
        centred = x - x.mean(0)
        gram = centred @ centred.T
        gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-30)
        weights = centred.T @ torch.linalg.solve(gram, y - y.mean(0))
        return weights.float(), (y.mean(0) - x.mean(0) @ weights).float()


def find_proxies(search: SearchModel, threat: Threat) -> list[Proxy]:
    judge = search.judge
    if judge.access != "gradients" or judge.is_random:
        return []
    proxies = []
    try:
        for proxy in Finder(search, threat).proxies():
            proxies.append(proxy)
    except FAILURES as error:  # some models cannot be traced, or copied
        if is_out_of_memory(error):
            raise
    return proxies
