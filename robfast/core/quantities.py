"""What a reader calls a metric, and how its values are shown."""

from typing import NamedTuple


class Quantity(NamedTuple):
    title: str
    is_share: bool = False  # from 0 to 1, and shown in per cent

    @property
    def caption(self) -> str:
        return f"{self.title} in per cent" if self.is_share else self.title

    def in_table_units(self, value: float) -> float:
        return 100 * value if self.is_share else value

    def rounded(self, number: float) -> float:
        """`number` is in table units. Only a share has a scale that is known."""
        return round(number, 4) if self.is_share else number

    def cell(self, number: float) -> str:
        """`number` is in table units, which the table's caption names."""
        return f"{number:.2f}" if self.is_share else f"{number:.4g}"

    def text(self, value: float) -> str:
        return f"{value:.2%}" if self.is_share else f"{value:.4g}"


ACCURACY = Quantity("accuracy", is_share=True)
