"""The interface of `autoattack.AutoAttack`, over robfast's engine."""

import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from robfast.attacks import autoattack
from robfast.attacks.apgd import APGD
from robfast.attacks.fab import FAB, UntargetedFAB
from robfast.attacks.race import Race
from robfast.attacks.run import USUAL_DRAWS, Attack
from robfast.attacks.square import Square
from robfast.compat import advice
from robfast.compat.examples import Examples, Given, examples
from robfast.compat.strict import Logger, Strict, log_precision
from robfast.core.config import FolderName
from robfast.core.errors import InputError, advising
from robfast.core.norms import THREATS, parse_norm
from robfast.core.settings import check_counts, choose
from robfast.core.verdict import Model
from robfast.evaluation import evaluate
from robfast.results.result import Result

VERSIONS = {
    "standard": ["apgd-ce", "apgd-t", "fab-t", "square"],
    "plus": ["apgd-ce", "apgd-dlr", "fab", "square", "apgd-t", "fab-t"],
    "rand": ["apgd-ce", "apgd-dlr"],
    "race": ["race"],
    "custom": [],
}


class Part(Strict):
    """The settings of one of the cascade's attacks."""


class AutoAttack(Strict):
    """`version` is "standard", "plus", "rand", "custom", or "race" for robfast's default attack."""

    def __init__(
        self,
        model: Model,
        norm: str = "Linf",
        eps: float = 0.3,
        seed: int | None = None,
        verbose: bool = True,
        attacks_to_run: Sequence[str] = (),
        version: str = "standard",
        is_tf_model: bool = False,
        device: torch.device | str | None = None,
        log_path: FolderName | None = None,
        *,
        tune: str = "float32",
    ) -> None:
        if is_tf_model:
            raise InputError("robfast evaluates PyTorch models only, so is_tf_model must be False")
        if THREATS[parse_norm(norm)].is_discrete:
            raise InputError(f"AutoAttack has no {norm} form; use Linf, L2 or L1")
        is_l1 = parse_norm(norm) == "L1"
        if attacks_to_run and version != "custom":
            raise InputError("attacks_to_run needs version='custom'")
        super().__init__(
            model=model,
            norm=norm,
            epsilon=eps,
            seed=seed,
            verbose=verbose,
            attacks_to_run=list(attacks_to_run),
            version=version,
            device=device,
            tune=tune,
            logger=Logger(log_path),
            apgd=Part(n_restarts=5, n_iter=100, eot_iter=1, use_largereps=is_l1),
            apgd_targeted=Part(n_restarts=1, n_iter=100, n_target_classes=9, use_largereps=is_l1),
            fab=Part(n_restarts=5, n_iter=100, n_target_classes=9),
            square=Part(n_restarts=1, n_queries=5000),
        )
        self.set_version(version)

    def set_version(self, version: str = "standard") -> None:
        if names := choose("version", version, VERSIONS):
            self.attacks_to_run = list(names)
        if names == VERSIONS["rand"]:
            self.apgd.n_restarts, self.apgd.eot_iter = 1, USUAL_DRAWS
        elif names:
            self.apgd.n_restarts = self.apgd_targeted.n_restarts = self.fab.n_restarts = 1
            self.apgd_targeted.n_target_classes = self.fab.n_target_classes = 9
            self.square.n_queries = 5000
            if names == VERSIONS["plus"]:
                self.apgd.n_restarts = self.fab.n_restarts = 5
            elif parse_norm(self.norm) == "L1":
                self.apgd.n_restarts = self.apgd_targeted.n_target_classes = 5
        self.version = version

    def _attacks(self, names: Sequence[str]) -> list[Attack]:
        apgd, targeted, fab, square = self.apgd, self.apgd_targeted, self.fab, self.square
        for name in ("apgd", "apgd_targeted", "fab", "square"):
            counts = vars(getattr(self, name)).items()
            check_counts(**{f"{name}.{key}": n for key, n in counts if key != "use_largereps"})
        # In the original, FAB-T sets the restarts to 1, for a later FAB too.
        fabs = [name for name in names if name in ("fab", "fab-t")]
        fab_runs = 1 if fabs[:1] == ["fab-t"] else fab.n_restarts
        norm = parse_norm(self.norm)
        if any(part.use_largereps != (norm == "L1") for part in (apgd, targeted)):
            raise InputError("APGD starts from a larger ball in L1 alone; leave use_largereps so")
        draws = USUAL_DRAWS if apgd.eot_iter == 1 else apgd.eot_iter
        parts: dict[str, list[Attack]] = {
            "apgd-ce": [APGD(steps=apgd.n_iter, runs=apgd.n_restarts, draws=draws)],
            "apgd-dlr": [APGD(steps=apgd.n_iter, runs=apgd.n_restarts, loss="dlr", draws=draws)],
            "apgd-t": [
                APGD(
                    steps=targeted.n_iter,
                    runs=targeted.n_restarts,
                    loss="dlr-t",
                    targets=targeted.n_target_classes,
                )
            ],
            "fab": [UntargetedFAB(steps=fab.n_iter, runs=fab_runs)],
            "fab-t": [FAB(steps=fab.n_iter, targets=fab.n_target_classes)],
            "square": [Square(queries=square.n_queries)] * square.n_restarts,
            "race": [Race()],
        }
        if list(names) == ["race"] and self.version == "race":
            stages = [attack for name in VERSIONS["standard"] for attack in parts[name]]
            if stages != autoattack(norm):
                raise InputError("the race has no APGD, FAB or Square to set; use version='custom'")
        return [attack for name in names for attack in choose("attack", name, parts)]

    def _log(self, line: str) -> None:
        if self.verbose:
            self.logger.log(line)

    def _evaluate(self, images: Any, labels: Any, attack: list[Attack], **more: Any) -> Result:
        settings = {"norm": self.norm, "device": self.device, "progress": self.verbose}
        settings["tune"] = self.tune
        seed = self.seed or 0
        result = evaluate(
            self.model, images, labels, self.epsilon, attack, seed, **settings, **more
        )
        log_precision(result, self._log)
        for warning in result.warnings if self.logger.log_path else ():
            self.logger.log(f"Warning: {warning}")
        return result

    def _cascade(self, images: Any, labels: Any, bs: int, state_path: FolderName | None) -> Result:
        if state_path is not None and Path(state_path).is_file():
            raise InputError(
                f"{state_path} is a file, and robfast's state is a folder; name a new path"
            )
        attacks = self._attacks(self.attacks_to_run)
        # Changed settings never run under the standard version's name.
        known = (AutoAttack(self.model, self.norm, version=v) for v in VERSIONS if VERSIONS[v])
        same = (it.version for it in known if it._attacks(it.attacks_to_run) == attacks)
        version = next(same, "custom")
        self._log(f"using {version} version including {', '.join(self.attacks_to_run)}.")
        ran = "robfast's race attack, not AutoAttack" if version == "race" else attacks
        self._log(f"robfast runs {ran}")
        result = self._evaluate(images, labels, attacks, batch_size=bs, out=state_path)
        self._log(f"initial accuracy: {result.clean_accuracy:.2%}")
        broken, left = Counter(result.broken_by), int(result.clean.sum())
        for name in () if result.expected else dict.fromkeys(attack.name for attack in attacks):
            left -= broken[name]
            self._log(f"robust accuracy after {name.upper()}: {left / len(result.clean):.2%}")
        return result

    def _examples(self, result: Result, images: Tensor, labels: Tensor, bs: int) -> Examples:
        job = self.model, Given(images), labels, self.norm, self.epsilon
        return examples(result, *job, batch_size=bs, device=self.device)

    @advising(advice.AUTOATTACK)
    def run_standard_evaluation(
        self,
        x_orig: Tensor,
        y_orig: Tensor,
        bs: int = 250,
        return_labels: bool = False,
        state_path: FolderName | None = None,
    ) -> Any:
        check_counts(bs=bs)
        result = self._cascade(x_orig, y_orig, bs, state_path)
        found, predictions, accuracy = self._examples(result, x_orig, y_orig, bs)
        if self.verbose:
            clean = result._source().read(range(len(result.clean)))
            largest = result._threat.distances(found.to(clean), clean).max()
            self._log(
                f"max {result._threat.norm} perturbation: {largest:.5f}, nan in tensor: "
                f"{found.isnan().sum()}, max: {found.max():.5f}, min: {found.min():.5f}"
            )
        self._log(f"robust accuracy: {accuracy:.2%}")
        return (found, predictions) if return_labels else found

    @advising(advice.AUTOATTACK)
    def run_standard_evaluation_individual(
        self, x_orig: Tensor, y_orig: Tensor, bs: int = 250, return_labels: bool = False
    ) -> dict[str, Any]:
        check_counts(bs=bs)
        each = {name: self._attacks([name]) for name in self.attacks_to_run}
        answers = {}
        self._log(f"running each alone: {', '.join(each)}")
        for name, attacks in each.items():
            started = time.perf_counter()
            result = self._evaluate(x_orig, y_orig, attacks, batch_size=bs)
            found, predictions, accuracy = self._examples(result, x_orig, y_orig, bs)
            answers[name] = (found, predictions) if return_labels else found
            self._log(
                f"robust accuracy by {name.upper()} \t {accuracy:.2%} \t "
                f"(time attack: {time.perf_counter() - started:.1f} s)"
            )
        return answers

    @advising(advice.AUTOATTACK)
    def clean_accuracy(self, x_orig: Tensor, y_orig: Tensor, bs: int = 250) -> float:
        check_counts(bs=bs)
        result = evaluate(self.model, x_orig, y_orig, 0, batch_size=bs, device=self.device)
        if self.verbose:
            print(f"clean accuracy: {result.clean_accuracy:.2%}")
        return result.clean_accuracy

    def get_logits(self, x: Tensor) -> Any:
        return self.model(x)
