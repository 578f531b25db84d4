"""The calling form of torchattacks: `adversarial = PGD(model, eps=8 / 255)(images, labels)`."""

from typing import Any

from torch import Tensor

from robfast.attacks import apgd, fab, pgd, square
from robfast.attacks.access import PacedSquare
from robfast.attacks.run import Attack
from robfast.compat import advice
from robfast.compat.autoattack import AutoAttack as Cascade
from robfast.compat.examples import Given, beside, examples
from robfast.compat.strict import Strict
from robfast.compat.variants import L2FromInside, TargetedPGD, summed_cross_entropy
from robfast.core.errors import InputError, advising
from robfast.core.norms import parse_eps
from robfast.core.settings import check_counts, choose
from robfast.core.verdict import Model
from robfast.data.checks import as_tensor
from robfast.evaluation import evaluate
from robfast.perturbation import perturb

__all__ = ["APGD", "APGDT", "BIM", "FAB", "FGSM", "PGD", "PGDL2", "AutoAttack", "Square"]


def fixed(**settings: tuple[Any, Any]) -> None:
    for name, (given, only) in settings.items():
        if given != only:
            raise InputError(f"robfast's {name} is always {only!r}; leave it out")


class Tool(Strict):
    def __init__(self, model: Model, norm: str, eps: float, **settings: Any) -> None:
        super().__init__(
            model=model, norm=norm, eps=eps, targeted=False, normalization_used=None, **settings
        )

    def set_normalization_used(self, mean: Any, std: Any) -> None:
        """Images then come and go normalised, and eps is still in pixels."""
        self.normalization_used = {"mean": mean, "std": std}

    def set_mode_targeted_by_label(self, quiet: bool = False) -> None:
        self.targeted = True

    def set_mode_default(self) -> None:
        self.targeted = False

    def _run(self, given: Given, labels: Tensor) -> Tensor:
        raise NotImplementedError

    @advising(advice.TORCHATTACKS)
    def __call__(self, inputs: Tensor, labels: Tensor) -> Tensor:
        counts = "steps", "n_restarts", "n_queries", "n_target_classes"
        check_counts(**{name: n for name, n in vars(self).items() if name in counts})
        given = Given(inputs, **self.normalization_used or {})
        return beside(self.model, self._run(given, as_tensor("labels", labels)))


class PGD(Tool):
    """It and its kin return the point of highest loss, where the originals return the last."""

    def __init__(
        self,
        model: Model,
        eps: float = 8 / 255,
        alpha: float = 2 / 255,
        steps: int = 10,
        random_start: bool = True,
    ) -> None:
        super().__init__(model, "Linf", eps, alpha=alpha, steps=steps, random_start=random_start)

    def _run(self, given: Given, labels: Tensor) -> Tensor:
        norm = L2FromInside if self.norm == "L2" else self.norm
        eps, options = parse_eps(self.eps, norm=norm), dict(given.options)
        if eps and self.alpha is not None and not 0 < self.alpha < float("inf"):
            raise InputError(f"alpha must be above 0, not {self.alpha!r}")
        size = self.alpha / eps if eps and self.alpha is not None else 1
        kind, sign = (TargetedPGD, -1) if self.targeted else (pgd.PGD, 1)
        if labels.shape[1:].numel() > 1:
            kind, options["loss"] = pgd.PGD, lambda z, rows: sign * summed_cross_entropy(z, rows)
        attack = kind(steps=self.steps, relative_step=size, random_start=self.random_start)
        job = self.model, given.pixels, labels, eps, attack
        return given.like(perturb(*job, norm=norm, tune="off", **options))


class FGSM(PGD):
    def __init__(self, model: Model, eps: float = 8 / 255) -> None:
        super().__init__(model, eps, eps, 1, False)
        self.alpha = None  # so that it follows eps


class BIM(PGD):
    def __init__(
        self, model: Model, eps: float = 8 / 255, alpha: float = 2 / 255, steps: int = 10
    ) -> None:
        steps = steps or int(min(eps * 255 + 4, 1.25 * eps * 255))  # the paper's rule
        super().__init__(model, eps, alpha, steps, False)


class PGDL2(PGD):
    def __init__(
        self,
        model: Model,
        eps: float = 1.0,
        alpha: float = 0.2,
        steps: int = 10,
        random_start: bool = True,
        eps_for_division: float = 1e-10,
    ) -> None:
        fixed(eps_for_division=(eps_for_division, 1e-10))
        super().__init__(model, eps, alpha, steps, random_start)
        self.norm = "L2"


class Evaluation(Tool):
    """As in the originals, an image that is not broken comes back as it was."""

    def _attacks(self) -> list[Attack]:
        raise NotImplementedError

    def _run(self, given: Given, labels: Tensor) -> Tensor:
        target = labels if self.targeted else None
        result = evaluate(
            *(self.model, given.pixels, labels, self.eps, self._attacks(), self.seed or 0),
            norm=self.norm,
            target=target,
            progress=self.verbose,
            tune="float32",
            **given.options,
        )
        found = examples(result, self.model, given, labels, self.norm, self.eps, target=target)
        return found.images


class APGD(Evaluation):
    def __init__(
        self,
        model: Model,
        norm: str = "Linf",
        eps: float = 8 / 255,
        steps: int = 10,
        n_restarts: int = 1,
        seed: int = 0,
        loss: str = "ce",
        eot_iter: int = 1,
        rho: float = 0.75,
        verbose: bool = False,
    ) -> None:
        fixed(eot_iter=(eot_iter, 1), rho=(rho, 0.75))
        super().__init__(
            model,
            norm,
            eps,
            steps=steps,
            n_restarts=n_restarts,
            seed=seed,
            loss=loss,
            verbose=verbose,
        )

    def _attacks(self) -> list[Attack]:
        return [apgd.APGD(steps=self.steps, runs=self.n_restarts, loss=self.loss)]


class APGDT(Evaluation):
    def __init__(
        self,
        model: Model,
        norm: str = "Linf",
        eps: float = 8 / 255,
        steps: int = 10,
        n_restarts: int = 1,
        seed: int = 0,
        eot_iter: int = 1,
        rho: float = 0.75,
        verbose: bool = False,
        n_classes: int = 10,
    ) -> None:
        fixed(eot_iter=(eot_iter, 1), rho=(rho, 0.75))
        super().__init__(
            model,
            norm,
            eps,
            steps=steps,
            n_restarts=n_restarts,
            seed=seed,
            verbose=verbose,
            n_target_classes=n_classes - 1,
        )

    def _attacks(self) -> list[Attack]:
        return [
            apgd.APGD(
                steps=self.steps, runs=self.n_restarts, loss="dlr-t", targets=self.n_target_classes
            )
        ]


class FAB(Evaluation):
    def __init__(
        self,
        model: Model,
        norm: str = "Linf",
        eps: float = 8 / 255,
        steps: int = 10,
        n_restarts: int = 1,
        alpha_max: float = 0.1,
        eta: float = 1.05,
        beta: float = 0.9,
        verbose: bool = False,
        seed: int = 0,
        multi_targeted: bool = False,
        n_classes: int = 10,
    ) -> None:
        fixed(alpha_max=(alpha_max, 0.1), eta=(eta, 1.05), beta=(beta, 0.9))
        super().__init__(
            model,
            norm,
            eps,
            steps=steps,
            n_restarts=n_restarts,
            seed=seed,
            verbose=verbose,
            multi_targeted=multi_targeted,
            n_target_classes=n_classes - 1,
        )

    def _attacks(self) -> list[Attack]:
        if not self.multi_targeted:
            return [fab.UntargetedFAB(steps=self.steps, runs=self.n_restarts)]
        fixed(n_restarts=(self.n_restarts, 1))
        return [fab.FAB(steps=self.steps, targets=self.n_target_classes)]


class Square(Evaluation):
    def __init__(
        self,
        model: Model,
        norm: str = "Linf",
        eps: float = 8 / 255,
        n_queries: int = 5000,
        n_restarts: int = 1,
        p_init: float = 0.8,
        loss: str = "margin",
        resc_schedule: bool = True,
        seed: int = 0,
        verbose: bool = False,
    ) -> None:
        fixed(p_init=(p_init, 0.8), loss=(loss, "margin"))
        super().__init__(
            model,
            norm,
            eps,
            n_queries=n_queries,
            n_restarts=n_restarts,
            resc_schedule=resc_schedule,
            seed=seed,
            verbose=verbose,
        )

    def _attacks(self) -> list[Attack]:
        kind = PacedSquare if self.resc_schedule else square.Square
        return [kind(queries=self.n_queries) for _ in range(self.n_restarts)]


class AutoAttack(Evaluation):
    def __init__(
        self,
        model: Model,
        norm: str = "Linf",
        eps: float = 8 / 255,
        version: str = "standard",
        n_classes: int = 10,
        seed: int | None = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            model, norm, eps, version=version, n_classes=n_classes, seed=seed, verbose=verbose
        )

    def _attacks(self) -> list[Attack]:
        versions = {name: name for name in ("standard", "plus", "rand", "race")}
        version = choose("version", self.version, versions)
        cascade = Cascade(self.model, self.norm, version=version)
        if version != "race":
            check_counts(least=2, n_classes=self.n_classes)
            cascade.apgd.n_iter = cascade.apgd_targeted.n_iter = cascade.fab.n_iter = 10
            cascade.apgd_targeted.n_target_classes = self.n_classes - 1
            cascade.fab.n_target_classes = self.n_classes - 1
        return [
            PacedSquare(queries=attack.queries) if isinstance(attack, square.Square) else attack
            for attack in cascade._attacks(cascade.attacks_to_run)
        ]
