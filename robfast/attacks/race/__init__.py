"""The default attack. See docs/race.md."""

from robfast.attacks.race.search import Race

__all__ = ["Race"]
