"""What a decoding step costs, from the times that the stages report. Pure."""

from collections.abc import Sequence

_WINDOW = 20
"""A mean follows about this many of the latest samples."""
_OUTLIER = 3
"""A step counts as at most this many times the expected one, since a stage may have been paused."""
_PRIOR_VARIANCE = 0.5
"""While the batches' rows vary less than this, the cost of a row stays near its prior."""
_TRANSIT_DRIFT = 1.05
_LEAST_SECONDS = 1e-6


class Mean:
    def __init__(self, prior: float = 0.0) -> None:
        self.value, self._count = prior, 0

    def add(self, sample: float) -> None:
        self._count = min(self._count + 1, _WINDOW)
        self.value += (sample - self.value) / self._count


class StepCosts:
    """Fits a line to the compute time of recent batches, by their rows. All is in seconds."""

    def __init__(self, free_rows: float, depth: int = 1) -> None:
        """`free_rows` is how many further rows are expected to double the time of one."""
        self._free_rows, self._depth = free_rows, depth
        self.reset()

    def reset(self) -> None:
        self.is_measured = False
        self.transit = 0.0
        """A batch's time on the links."""
        self.row = 1 / self._free_rows
        self._rows, self._squares = Mean(1), Mean(1)
        self._seconds, self._products = Mean(1), Mean(1)
        self._slowest = Mean(1 / self._depth)

    def compute(self, rows: int) -> float:
        """The time of all stages together."""
        return max(self._seconds.value + (rows - self._rows.value) * self.row, self.row * rows)

    def latency(self, rows: int) -> float:
        return self.compute(rows) + self.transit

    def period(self, rows: int) -> float:
        """How soon the pipeline can take the next batch without its waiting anywhere."""
        return self.compute(rows) * self._slowest.value

    def add(self, rows: int, stages: Sequence[float], latency: float) -> None:
        """`stages` are the peers' own figures, so the master's `latency` bounds them."""
        reported = sum(stages)
        seconds = max(min(reported or latency, latency), _LEAST_SECONDS)
        self._slowest.add(max(max(stages) / reported if reported else 0, 1 / self._depth))
        # A batch that has waited in a queue says little about the links, so the least counts.
        transit = max(latency - seconds, 0)
        if self.is_measured:
            transit = min(transit, self.transit * _TRANSIT_DRIFT + 1e-5)
            seconds = min(seconds, _OUTLIER * self.compute(rows))
        self.is_measured, self.transit = True, transit
        self._rows.add(rows)
        self._squares.add(rows * rows)
        self._seconds.add(seconds)
        self._products.add(rows * seconds)
        mean_rows, mean_seconds = self._rows.value, self._seconds.value
        prior = mean_seconds / (mean_rows - 1 + self._free_rows)
        covariance = self._products.value - mean_rows * mean_seconds
        variance = self._squares.value - mean_rows**2
        slope = (covariance + _PRIOR_VARIANCE * prior) / (variance + _PRIOR_VARIANCE)
        self.row = min(max(slope, 0), mean_seconds / mean_rows)
