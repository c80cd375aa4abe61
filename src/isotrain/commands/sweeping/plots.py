"""curves.png and keys.png. Trials come best first."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isotrain.commands.sweeping.sweep import Trial
from isotrain.tracking.metrics import read_rows
from isotrain.tracking.plots import literal

_NAMED = 10  # as many as have a colour of their own


def curves(trials: Sequence[Trial], names: dict[int, str], metric: str, file: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    figure = Figure(figsize=(12, 4), layout="constrained")
    runs = [read_rows(trial.folder.path / "metrics.jsonl") for trial in trials]
    logged = metric != "train/loss" and any(metric in row for row in runs[0])
    panels = ["train/loss", metric] if logged else ["train/loss"]
    for axes, name in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for place, (trial, rows) in enumerate(zip(trials, runs, strict=True)):
            points = {row["step"]: row[name] for row in rows if row.get(name) is not None}
            style: dict[str, Any] = {"color": "0.8", "zorder": 1}
            if place < _NAMED:
                text = literal(f"#{trial.number}  {names[trial.number][:50]}")
                style = {"label": text, "zorder": 2 + _NAMED - place}
            marker = "o" if len(points) < 20 else None
            axes.plot(list(points), list(points.values()), marker=marker, ms=3, **style)
        values = [y for line in axes.lines for y in line.get_ydata()]
        axes.set(title=literal(name), xlabel="update", yscale=_scale(values))
        axes.grid(alpha=0.3)
    keys = ", ".join(key.lstrip("+") for key in trials[0].point)
    axes.legend(title=keys, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
    figure.savefig(file, dpi=110)


def keys(rows: list[dict[str, Any]], names: Sequence[str], metric: str, file: Path) -> None:
    from matplotlib.figure import Figure

    across = min(len(names), 4)
    down = math.ceil(len(names) / across)
    figure = Figure(figsize=(3.8 * across + 0.5, 3.4 * down), layout="constrained")
    scores = [row[metric] for row in rows]
    for index, name in enumerate(names):
        axes = figure.add_subplot(down, across, index + 1)
        values = [row[name] for row in rows]
        if any(isinstance(value, str) for value in values) or name == "seed":
            values = [literal(str(value)[-24:]) for value in values]
        else:
            axes.set_xscale(_scale(values))
        axes.scatter(values, scores, alpha=0.7)
        axes.scatter(values[:1], scores[:1], marker="*", s=200, color="C3")
        axes.set(xlabel=name, ylabel=literal(metric), yscale=_scale(scores), xmargin=0.1)
        axes.grid(alpha=0.3)
    figure.savefig(file, dpi=110)


def _scale(values: Sequence[float]) -> str:
    return "log" if values and 0 < 10 * min(values) <= max(values) else "linear"
