"""The search behind `curve`: each sample's closest adversarial point. See docs/race.md."""

from robfast.attacks.closest.search import Closest, Pilot

__all__ = ["Closest", "Pilot"]
