"""`evaluate` and `Evaluator`: robust accuracy at one radius."""

import json
import time
import weakref
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from robfast.attacks import AttackSpec
from robfast.attacks.access import parse_access
from robfast.core.config import CALL, HELP, Config, options_of, with_options
from robfast.core.errors import InputError, first_line
from robfast.core.notes import note, print_line
from robfast.core.settings import check_whole, parse_device, parse_normalisation
from robfast.core.verdict import Model
from robfast.core.workers import Workers
from robfast.data.sources import Source
from robfast.model.batching import BatchSize, first_batch_size
from robfast.model.borrowing import BORROWING, device_behind, device_of, may_hide_a_gpu, unwrapped
from robfast.model.independence import FoundRandom
from robfast.model.judge import Judge
from robfast.model.opening import Purpose, open_model
from robfast.pipeline.run import Invocation, Storage
from robfast.pipeline.setup import set_up, surrogates_of
from robfast.pipeline.stages import Runtime
from robfast.results.result import Result
from robfast.stop_rules import FIRST_SUCCESS
from robfast.store.formats import HEADER
from robfast.tuning.tuner import Tuner

Images: TypeAlias = Tensor | ArrayLike | Dataset[Any] | DataLoader[Any] | Source
Labels: TypeAlias = Tensor | ArrayLike | None
OF_THE_CALL = options_of(CALL)


def as_folder(option: str, name: object) -> Path | None:
    if not isinstance(name, str | PathLike | None):
        raise InputError(
            f"{option} must name a results folder, not be a {type(name).__name__}; "
            "an evaluation makes one when it is given out="
        )
    return None if name is None else Path(name)


def as_json(provenance: dict[str, Any]) -> dict[str, Any]:
    """Now, so that no commit can fail on it. Paths and other objects become text."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    try:
        return dict(json.loads(json.dumps({**provenance}, default=plain)))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"provenance must be a dictionary with text keys: {first_line(error)}"
        ) from None


def forget_if_empty(folder: Path | None) -> None:
    if folder and not any(folder.glob("records-*")):
        (folder / HEADER).unlink()


def device_for(model: Model, source: Source) -> torch.device:
    device = device_of(model) or source.device
    return device_behind(model, source.read([0, 0])) if may_hide_a_gpu(model, device) else device


def take_call_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.pop(name) for name in OF_THE_CALL if name in options}


class Evaluator:
    """`evaluate` with everything but the model fixed, for use after each epoch of training.

    Called again on the same model, it reads the current weights into the tuned copy that it kept.
    """

    _stop_rule = FIRST_SUCCESS

    @with_options([name for name in HELP if name not in OF_THE_CALL])
    def __init__(
        self,
        images: Images,
        labels: Labels = None,
        eps: float | str | Tensor = Config.eps,
        attack: AttackSpec = Config.attack,
        seed: int = Config.seed,
        **options: Any,
    ) -> None:
        self._config = config = Config(eps, attack, seed, **options)
        self._normalisation = parse_normalisation(config.mean, config.std)
        self._rows = config.batch_size
        if self._rows is not None:
            self._rows = check_whole("batch_size", self._rows, 1, 2**20)
        self._tuner = Tuner(config.tune)
        self._device = None if config.device is None else parse_device(config.device)
        self._workers = Workers(config.distributed)
        self._job, self._source = set_up(config, images, labels, self._stop_rule, self._workers)
        self.free()  # which also sets the first batch size

    def free(self) -> None:
        """Drop the tuned copy and its compiled code. The next call tunes again."""
        rows = self._rows or first_batch_size(self._source.shape.numel())
        self._batch = BatchSize(rows, is_provisional=self._rows is None)
        self._tuner = Tuner(self._config.tune)
        self._tuned_for: tuple[weakref.ref[nn.Module], torch.device] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy leaves out the tuned copy."""
        return vars(self) | {"_tuner": Tuner(self._config.tune), "_tuned_for": None}

    @with_options(OF_THE_CALL)
    def __call__(
        self, model: Model, *, provenance: dict[str, Any] | None = None, **options: Any
    ) -> Result:
        """The arguments are `evaluate`'s. `provenance` is stored with a folder's records."""
        started = time.monotonic()
        config = replace(self._config, **options)
        is_first_worker = self._workers.rank == 0
        storage = self._storage(config, provenance or {})
        job = replace(
            self._job, budget=self._job.budget._replace(goes_on=bool(storage.survivors_of))
        )
        job.budget.check()
        model = unwrapped(model)
        access = parse_access(config.access)
        surrogates = surrogates_of(config)
        with BORROWING, ExitStack() as stack:
            device = self._device_for(model)
            backend = self._job.backend(config.backend, device, self._source.shape)
            judge = self._open(model, access, device, stack)
            try:
                opened = [self._open(other, "gradients", device, stack) for other in surrogates]
            except InputError as error:
                raise error.prefixed("of the surrogate") from error
            judge = judge.with_surrogates(opened)
            runtime = Runtime(backend, self._tuner, self._workers)

            def run(judge: Judge) -> Result:
                invocation = Invocation(job, judge, runtime, storage, started)
                result = invocation.run(shows_progress=config.progress and is_first_worker)
                if invocation.has_worked:
                    self._print_notes(judge, result)
                elif config.progress and is_first_worker:
                    note("that job was finished already, so its figures are the stored ones")
                return result

            try:
                result = run(judge)
            except FoundRandom:
                self._workers.lead(lambda: forget_if_empty(storage.out))
                result = run(judge.as_random())
        for warning in result.warnings if is_first_worker else ():
            print_line(f"warning: {warning}")
        return result

    def _storage(self, config: Config, provenance: dict[str, Any]) -> Storage:
        if config.out is None and (self._workers.count > 1 or not config.keep_images):
            raise InputError(
                "several workers, or leaving out images, need a results folder",
                in_python="name one with out",
                on_command_line="name one with --out",
            )
        if config.out is not None and config.trace:
            raise InputError("a results folder keeps no trace; leave out one of trace and out")
        out, earlier = as_folder("out", config.out), as_folder("survivors_of", config.survivors_of)
        return Storage(out, config.keep_images, earlier, as_json(provenance))

    def _device_for(self, model: Model) -> torch.device:
        """Also drops what was tuned for another model or device."""
        device = self._device or device_for(model, self._source)
        tuned_for = (weakref.ref(model), device) if isinstance(model, nn.Module) else None
        if tuned_for != self._tuned_for:
            self.free()
            self._tuned_for = tuned_for
        return device

    def _open(self, model: Model, access: str, device: torch.device, until: ExitStack) -> Judge:
        opening = open_model(
            model,
            self._source,
            device,
            self._normalisation,
            purpose=Purpose.ATTACK,
            threat=self._job.threat,
            objective=self._job.objective,
            batch=self._batch,
            access=access,
        )
        return until.enter_context(opening)

    def _print_notes(self, judge: Judge, result: Result) -> None:
        if self._workers.rank == 0:
            if judge.probe.choice:
                note(f"evaluated the model's {judge.probe.choice}")
            if result.bridges:
                note(f"bridged {', '.join(result.bridges)}")
            for proxy in result.proxies:
                if proxy.samples:
                    note(f"attacked {proxy}")
        for skipped in self._tuner.skipped[-1:]:
            note(f"skipped {skipped}")


@with_options(list(HELP))
def evaluate(
    model: Model,
    images: Images,
    labels: Labels = None,
    eps: float | str | Tensor = Config.eps,
    attack: AttackSpec = Config.attack,
    seed: int = Config.seed,
    **options: Any,
) -> Result:
    """Measure the model's accuracy when each image may be changed by up to `eps`.

    Args:
        model: A module or function from a batch of images to `(N, classes)` logits.
        images: A tensor or array with a sample in each row and pixels in [0, 1], or uint8. Or a
            `Dataset` or `DataLoader`.
        labels: A class number for each image. A data set needs none.
    """
    of_the_call = take_call_options(options)
    return Evaluator(images, labels, eps, attack, seed, **options)(model, **of_the_call)
