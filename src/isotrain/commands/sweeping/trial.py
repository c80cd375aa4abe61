"""One trial of a sweep, and how it stands."""

import math
from dataclasses import dataclass, field
from typing import Any

from isotrain.commands.sweeping.objective import Objective
from isotrain.commands.sweeping.space import Point
from isotrain.runs.folder import RunFolder
from isotrain.tracking.metrics import read_rows


@dataclass
class Trial:
    number: int
    point: Point
    folder: RunFolder
    error: str | None = None
    status: str = "pending"  # until it starts; then as in summary.json
    score: float | None = None
    rungs: list[float | None] = field(default_factory=list)  # its score at each, under a pruner
    step: int = 0
    other_code: str | None = None  # why it is not ranked, if it ran another version

    @property
    def ended(self) -> bool:
        return self.status in ("finished", "failed")

    @property
    def waits(self) -> bool:
        return self.status in ("paused", "pruned")

    def has_reached(self, rung: int) -> bool:
        return self.ended or len(self.rungs) > rung

    def results(self) -> dict[str, Any]:
        """The last value of everything that the run measured."""
        rows = read_rows(self.folder.path / "metrics.jsonl")
        if self.status != "running":  # until the end, the summary lags behind
            rows.append(self.folder.summary)
        measured = (int, float, type(None))
        return {k: v for row in rows for k, v in row.items() if type(v) in measured}

    def refresh(self, objective: Objective, next_rung: int | None = None) -> None:
        """Read how a trial that is not running stands."""
        summary = self.folder.summary
        status = summary.get("status", "pending")
        self.step, self.score = summary.get("step", 0), None
        if status == "finished" or (status in ("paused", "pruned") and not self.error):
            self.status, self.error = status, None
            self.score = objective.score(summary, read_rows(self.folder.path / "metrics.jsonl"))
            if self.waits and self.step >= (next_rung or math.inf):
                self.rungs.append(self.score)
        elif self.error or status == "failed":
            self.status, self.error = "failed", self.error or summary.get("error")
        else:
            self.status = "pending" if status == "pending" else "interrupted"
