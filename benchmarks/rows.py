"""One line of the result table."""

from collections.abc import Callable
from dataclasses import dataclass

ROUNDS = 3


@dataclass(frozen=True)
class Row:
    measure: str
    ours: float
    peer: str
    theirs: float
    unit: str = "tokens/s"
    at_least: float | None = None
    at_most: float | None = None
    digits: int = 1

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def is_speed_against_an_engine(self) -> bool:
        return self.unit == "tokens/s" and self.peer.startswith(("llama.cpp", "transformers"))

    def __str__(self) -> str:
        target = ""
        if self.at_least:
            target = f"≥ {self.at_least:g} {'met' if self.ratio >= self.at_least else 'MISSED'}"
        if self.at_most:
            target = f"≤ {self.at_most:g} {'met' if self.ratio <= self.at_most else 'MISSED'}"
        ours, theirs = (f"{figure:,.{self.digits}f}" for figure in (self.ours, self.theirs))
        figures = f"{ours} {self.unit} | {self.peer} | {theirs}"
        return f"| {self.measure} | {figures} | {self.ratio:.2f} | {target} |"


HEADER = "| Measure | Ours | Against | Theirs | Ratio | Target |\n|" + " --- |" * 6


def best_of(*contenders: Callable[[], float], rounds: int = ROUNDS) -> list[float]:
    """Returns each contender's best result. They alternate, so that machine noise affects all."""
    results = [[measure() for measure in contenders] for _ in range(rounds)]
    return [max(figures) for figures in zip(*results, strict=True)]
