"""What the rows count across updates. It is saved with each checkpoint, as a plain dict."""

import math
from typing import Any


class Totals:
    def __init__(self, state: dict[str, Any]) -> None:
        """An empty `state` is that of a new run."""
        self.counts: dict[str, float] = dict(state.get("counts", {}))
        # For each name: how many values there were since the last row, their sum and the largest.
        self._since_row: dict[str, list[float]] = dict(state.get("since_row", {}))

    def state(self) -> dict[str, Any]:
        return {"counts": dict(self.counts), "since_row": dict(self._since_row)}

    def count(self, samples: float, tokens: float, epoch: float | None) -> None:
        for name, more in (("samples", samples), ("tokens", tokens)):
            if more:
                self.counts[name] = self.counts.get(name, 0) + round(more)
        if epoch is not None:
            self.counts["epoch"] = epoch

    def observe(self, name: str, value: float | None) -> None:
        if value is not None and math.isfinite(value):  # an overflow under fp16 has no norm
            count, total, largest = self._since_row.get(name, (0, 0.0, value))
            self._since_row[name] = [count + 1, total + value, max(largest, value)]

    def take_spread(self) -> dict[str, float]:
        """The mean and the largest of each value since this was last called."""
        row: dict[str, float] = {}
        for name, (count, total, largest) in self._since_row.items():
            row |= {f"{name}_mean": total / count, f"{name}_max": largest}
        self._since_row = {}
        return row
