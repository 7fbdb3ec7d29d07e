"""Prints a benchmark's figures beside their targets."""

from dataclasses import dataclass

from rich.console import Console
from rich.table import Table


@dataclass(frozen=True)
class Row:
    measure: str
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def missed(self) -> bool:
        return (self.at_least is not None and not self.value >= self.at_least) or (
            self.at_most is not None and not self.value <= self.at_most
        )

    @property
    def target(self) -> str:
        bounds = ((">=", self.at_least), ("<=", self.at_most))
        return " and ".join(f"{sign} {bound:.4g}" for sign, bound in bounds if bound is not None)


def report(title: str, rows: list[Row]) -> int:
    """Prints the rows, and returns an exit code that is 1 if a target was missed."""
    table = Table("Measure", "Value", "Target", "", title=title)
    for row in rows:
        verdict = "MISSED" if row.missed else "met" if row.target else ""
        table.add_row(row.measure, f"{row.value:.4g} {row.unit}", row.target, verdict)
    Console(width=110).print(table)
    return int(any(row.missed for row in rows))
