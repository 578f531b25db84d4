"""The interface of the CR authors' `CRAttack`, over robfast's engine."""

from torch import Tensor

from robfast.attacks.cr import CR
from robfast.compat import advice
from robfast.compat.examples import Examples, Given, beside, examples
from robfast.compat.strict import Logger, Strict, log_precision
from robfast.core.config import FolderName
from robfast.core.errors import advising
from robfast.core.settings import check_counts
from robfast.core.verdict import Model
from robfast.evaluation import evaluate
from robfast.results.result import Result


class CRAttack(Strict):
    """The CR authors' class, with their arguments."""

    def __init__(
        self,
        model: Model,
        eps: float = 8 / 255,
        max_iter: int = 150,
        decay_steps: int = 30,
        target_numbers: int = 3,
        restart: int = 5,
        random_start: bool = True,
        seed: int = 0,
        log_path: FolderName | None = None,
        *,
        tune: str = "float32",
    ) -> None:
        super().__init__(
            model=model,
            eps=eps,
            max_iter=max_iter,
            decay_steps=decay_steps,
            target_num=target_numbers,
            restart=restart,
            random_start=random_start,
            seed=seed,
            tune=tune,
            logger=Logger(log_path),
        )

    def _attack(self) -> CR:
        check_counts(max_iter=self.max_iter, restart=self.restart, target_numbers=self.target_num)
        check_counts(least=3, decay_steps=self.decay_steps)
        return CR(
            steps=self.max_iter,
            period=self.decay_steps,
            rounds=self.restart,
            targets=self.target_num,
            random_start=self.random_start,
        )

    @advising(advice.CRATTACK)
    def _evaluate(self, images: Tensor, labels: Tensor, bs: int | None) -> tuple[Result, Examples]:
        check_counts(bs=bs)
        attack = self._attack()
        result = evaluate(
            self.model, images, labels, self.eps, attack, self.seed, batch_size=bs, tune=self.tune
        )
        return result, examples(
            result, self.model, Given(images), labels, "Linf", self.eps, batch_size=bs
        )

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """The adversarial images, and each one's forward and backward passes."""
        result, found = self._evaluate(images, labels, None)
        parts = found.images, result.forwards.float(), result.backwards.float()
        return tuple(beside(self.model, part) for part in parts)

    __call__ = forward

    def run_standard_evaluation(self, x_orig: Tensor, y_orig: Tensor, bs: int = 100) -> Tensor:
        log = self.logger.log
        log(f"robfast runs {self._attack()}")
        result, found = self._evaluate(x_orig, y_orig, bs)
        log_precision(result, log)
        for warning in result.warnings if self.logger.log_path else ():
            log(f"Warning: {warning}")
        log(f"Robust accuracy: {round(100 * found.accuracy, 2)}%")
        forwards, backwards = float(result.forwards.sum()), float(result.backwards.sum())
        log(f"Total forward: {forwards}, Total backward: {backwards}")
        return beside(self.model, found.images)
