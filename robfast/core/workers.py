"""The processes of one job. They share a work counter, a few results at the start, and a folder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar
from uuid import uuid4

import torch.distributed as dist

from robfast.core.errors import InputError, RobfastError

T = TypeVar("T")

PATIENCE = timedelta(days=7)  # for the slowest worker; a dead one is noticed at once


class Workers:
    """One process alone, unless it is `distributed`."""

    def __init__(self, distributed: bool = False) -> None:
        self.rank, self.count = 0, 1
        if distributed:
            if not dist.is_initialized():
                if not dist.is_torchelastic_launched():
                    raise InputError(
                        "distributed=True needs torchrun, or an initialised process group"
                    )
                dist.init_process_group("gloo", timeout=PATIENCE)
            self.group: Any = dist.new_group(backend="gloo", timeout=PATIENCE)
            self.rank, self.count = dist.get_rank(), dist.get_world_size()

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.count]

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every worker's result. If one raises a RobfastError, all do."""
        if self.count == 1:
            return [work()]
        results: list[Any] = [None] * self.count
        try:
            mine: T | RobfastError = work()
        except RobfastError as error:
            mine = error
        dist.all_gather_object(results, mine, self.group)
        for result in results:
            if isinstance(result, RobfastError):
                raise result
        return results

    def lead(self, work: Callable[[], T]) -> T:
        """The result of work that only the first worker does."""
        first: Any = self.gather(lambda: None if self.rank else work())[0]
        return first  # type: ignore[no-any-return]

    def first_then_all(self, work: Callable[[], T]) -> T:
        """Each worker's own result. The others wait until the first has its own."""
        results: list[T] = []
        self.lead(lambda: results.append(work()))
        return results[0] if results else work()

    def hand_out(self, ids: Sequence[int], most: int) -> Iterator[int]:
        """The ids that this worker claims, a few at a time, as it gets to them."""
        if self.count == 1:
            return iter(ids)
        key, store = self.lead(lambda: f"robfast-{uuid4()}"), self.group.get_group_store()
        size = min(max(len(ids) // (16 * self.count), 1), most)

        def claims() -> Iterator[int]:
            while claimed := ids[(end := store.add(key, size)) - size : end]:
                yield from claimed

        return claims()


@contextmanager
def launched_workers() -> Iterator[Workers]:
    """A command's workers: all the processes of a torchrun, or else this one."""
    try:
        yield Workers(dist.is_torchelastic_launched())
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
