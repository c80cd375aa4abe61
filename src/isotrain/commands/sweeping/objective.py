"""What ranks the trials of a sweep: a metric, its direction, and which of its values counts."""

import math
from dataclasses import dataclass
from typing import Any

from isotrain.commands.sweeping.space import Settings
from isotrain.config.direction import known_mode
from isotrain.errors import UserError
from isotrain.tracking.metrics import Row

_DIRECTIONS: dict[str | None, str] = {"min": "minimize", "max": "maximize"}


@dataclass
class Objective:
    metric: str
    direction: str
    rank_by: str
    monitor: str
    is_monitor: bool  # whether the trials keep their best checkpoint by it, in this direction

    @property
    def logged_name(self) -> str:
        return self.monitor if self.metric == "best" else self.metric

    def as_loss(self, score: float | None) -> float:
        """Less is better, and no score is worst."""
        if score is None:
            return math.inf
        return score if self.direction == "minimize" else -score

    def score(self, summary: Row, rows: list[Row]) -> float | None:
        """Of a run that has finished or is paused."""
        name = self.logged_name
        last = {key: value for row in (*rows, summary) for key, value in row.items()}.get(name)
        last = last if isinstance(last, int | float) else None
        if self.metric == "best" and self.rank_by == "last":
            return last if summary.get("best") is None else summary["best"]
        if self.rank_by == "last":
            return last
        if not self.is_monitor:  # what the final weights gave, which may be earlier ones
            final = [row for row in rows if row["step"] == summary.get("final_step")]
            return next((row[name] for row in final if name in row), last)
        # A pause evaluates without telling the monitor, so `last` may beat its best.
        values = [summary.get("best"), last]
        start = summary.get("parent", {}).get("step", -1)
        if (summary.get("best_step") or 0) <= start:  # the parent's, which all branches share
            values[0:1] = [row.get(name) for row in rows if row["step"] > start]
        return min(values, key=self.as_loss)


def choose(settings: Settings, saved: dict[str, Any], monitor: str, mode: str) -> Objective:
    """From the command, the settings that a stored sweep has `saved`, and the trials' monitor."""
    metric, direction, rank_by = settings.metric, settings.direction, settings.rank_by
    if rank_by == "auto":
        rank_by = saved.get("rank_by", "last") if saved else "best"
        metric = metric or (saved["metric"] if rank_by == "last" else None)
    metric = metric or monitor
    is_monitor = metric in (monitor, "best")
    monitors_own = _DIRECTIONS.get(known_mode(monitor) if mode == "auto" else mode)
    if direction != "auto":
        chosen: str | None = direction
    elif saved.get("metric") == metric and not known_mode(metric):
        chosen = saved["direction"]
    else:
        chosen = monitors_own if is_monitor else _DIRECTIONS.get(known_mode(metric))
    if chosen is None:
        how = "checkpoint.mode=min or max" if is_monitor else "sweep.direction=minimize or maximize"
        raise UserError(f"Is less or more of {metric} better? Add {how}, or check its name.")
    return Objective(metric, chosen, rank_by, monitor, is_monitor and chosen == monitors_own)
