"""From the caller's options and data to a job. Every entry point begins here."""

from dataclasses import replace
from typing import Any

from torch import nn

from robfast.attacks.access import check_surrogates, parse_access, query_attack, transfer_attack
from robfast.attacks.race import Race
from robfast.attacks.run import Attack
from robfast.core.budget import Budget, parse_budget
from robfast.core.classification import parse_objective
from robfast.core.config import USUAL_EPS, Config
from robfast.core.errors import InputError
from robfast.core.norms import THREATS, Linf, is_by_element, parse_threat, threat_class
from robfast.core.settings import check_seed, parse_normalisation
from robfast.core.tasks import parse_task
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.data.layouts import LAST, as_channels_last, parse_layout, with_likely_layout
from robfast.data.sources import Source, as_source
from robfast.engine.job import Job
from robfast.model.batching import first_batch_size
from robfast.stop_rules import StopRule


def check_unambiguous(eps: Any, source: Source) -> None:
    """A vector of radii is taken only for the columns of a table."""
    if not is_by_element(eps) or eps.ndim != 1:
        return
    ones = ", 1" * len(source.shape)
    if len(source.shape) > 1:
        per_channel = source.per_channel_shape
        raise InputError(
            f"eps has {len(eps)} values, and it is not clear what each is for",
            "for several radii, use `curve` or evaluate each in turn; for a radius by element, "
            f"give it a sample's axes, such as {per_channel}; in `perturb`, the shape "
            f"({len(source)}{ones}) gives one for each sample",
        )
    if len(eps) == len(source) == source.shape[0]:
        raise InputError(
            f"eps has {len(eps)} values, which may be one for each sample or for each column",
            f"give it the shape (1, {len(eps)}) for columns, or in `perturb` ({len(eps)}{ones}) "
            "for samples",
        )


def attacks_of(config: Config, stop_rule: StopRule, norm: str) -> list[Attack]:
    access = parse_access(config.access)
    if config.queries is not None and access not in ("scores", "labels"):
        raise InputError(
            "queries needs access without gradients"
            if access == "gradients"
            else "a transfer attack makes no queries",
            in_python='give access="scores" or "labels"',
            on_command_line="give --access scores or labels",
        )
    if access == "gradients":
        return stop_rule.attacks(config.attack, config.effort, norm)
    if config.attack not in ("race", ["race"]) or config.effort is not None:
        raise InputError(f"the access {access!r} has its own attack; leave out attack and effort")
    if access == "none":
        if config.trace:
            raise InputError("the transfer attack keeps no trace; leave out trace")
        return [transfer_attack(norm)]
    if access == "labels" and (config.task or config.top or config.margin):
        raise InputError("task, top and margin need more than labels; use the access 'scores'")
    return [query_attack(access, config.queries, norm)]


def budget_of(config: Config, attacks: list[Attack]) -> Budget:
    budget = parse_budget(config.passes, config.draws)
    if budget.passes is not None and [type(attack) for attack in attacks] != [Race]:
        raise InputError("only the race keeps to a number of passes; leave out attack and access")
    return budget


def surrogates_of(config: Config) -> list[Model]:
    given = config.surrogate
    if isinstance(given, list | tuple | nn.ModuleList):
        surrogates = list(given)
    else:
        surrogates = [] if given is None else [given]
    check_surrogates(parse_access(config.access), len(surrogates))
    return surrogates


def laid_out(source: Source, config: Config) -> Source:
    layout = parse_layout("layout", config.layout)
    if layout == LAST:
        return as_channels_last(source)
    if layout or threat_class(config.norm) not in THREATS.values():  # one's own sees them as given
        return source
    return with_likely_layout(source, parse_normalisation(config.mean, config.std))


def set_up(
    config: Config, images: Any, labels: Any, stop_rule: StopRule, workers: Workers
) -> tuple[Job, Source]:
    """Options are checked before the data, which may be slow to read."""
    if config.trace not in (False, True, "full"):
        raise InputError(f"trace must be False, True or 'full', not {config.trace!r}")
    kind = threat_class(config.norm)
    if kind is not Linf and config.eps is USUAL_EPS:
        raise InputError(f"{kind.__name__} has no default radius; give eps")
    bounds = images.bounds if isinstance(images, Source) else config.bounds
    threat = parse_threat(config.eps, bounds, kind, config.levels)
    attacks = attacks_of(config, stop_rule, threat.norm)
    budget = budget_of(config, attacks)
    seed = check_seed(config.seed)
    task = parse_task(config.task)

    source = as_source(images, labels, workers, threat.bounds, task is None or task.has_classes)
    if not isinstance(images, Source):
        source = laid_out(source, config)
    objective = parse_objective(
        len(source), config.target, config.top, config.reject, config.margin, task
    )
    check_unambiguous(config.eps, source)
    threat = stop_rule.searched_threat(threat, source.shape)
    if threat.region:
        threat.region.check(source.model_shape, source.channels_last)
    if threat.region and source.channels_last:
        threat = replace(threat, region=threat.region.with_channels_first(len(source.shape)))
    if threat.region:
        for _, clean in source.batches(range(len(source)), first_batch_size(source.shape.numel())):
            threat.region.check_images(clean, threat.eps, threat.bounds)
    job = Job(threat, tuple(attacks), seed, objective, stop_rule, trace=config.trace, budget=budget)
    return job, source
