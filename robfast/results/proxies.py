"""What the attacks through a defence's proxies achieved."""

from collections import Counter
from typing import NamedTuple

from robfast.store.store import Store


class ProxyUse(NamedTuple):
    description: str
    """What stood for the defence, and where that is in your code."""
    samples: int
    """How many it broke. In a curve or a task, how many have their point from it."""

    def __str__(self) -> str:
        return f"{self.description} ({self.samples} {'sample' if self.samples == 1 else 'samples'})"


def proxies_of(store: Store) -> tuple[ProxyUse, ...]:
    descriptions = next((facts.proxies for facts in reversed(store.facts) if facts.proxies), [])
    counts = Counter(record.proxy for record in store.records.values())
    return tuple(ProxyUse(text, counts[number]) for number, text in enumerate(descriptions))
