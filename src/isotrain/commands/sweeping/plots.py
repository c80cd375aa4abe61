"""curves.png and keys.png. Trials come best first."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isotrain.commands.sweeping.trial import Trial
from isotrain.tracking.figures import draw_curves
from isotrain.tracking.metrics import read_rows
from isotrain.tracking.plots import Curve, literal, scale_for


def curves(trials: Sequence[Trial], names: dict[int, str], metric: str, file: Path) -> None:
    panels: dict[str, dict[str, list[Curve]]] = {"train/loss": {}, metric: {}}
    stopped = []
    for trial in trials:
        rows = read_rows(trial.folder.path / "metrics.jsonl")
        label = f"#{trial.number}  {names[trial.number][:50]}"
        if trial.waits:  # the evaluation at a pause is in the summary alone
            rows.append(trial.folder.summary)
            stopped.append(label := f"{label}, {trial.status} at {trial.step}")
        for name, lines in panels.items():
            lines[label] = [{row["step"]: row[name] for row in rows if row.get(name) is not None}]
    title = ", ".join(key.lstrip("+") for key in trials[0].point)
    draw_curves(panels, "step", file, title, stopped, most_named=10)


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
            axes.set_xscale(scale_for(values))
        colours = ["C0" if row.get("status", "finished") == "finished" else "0.7" for row in rows]
        axes.scatter(values, scores, alpha=0.7, c=colours)
        for value, row in zip(values, rows, strict=True):
            if row.get("status") in ("paused", "pruned"):  # its score is that of an earlier update
                axes.annotate(f" {row['step']}", (value, row[metric]), color="0.5", fontsize=7)
        axes.scatter(values[:1], scores[:1], marker="*", s=200, color="C3")
        axes.set(xlabel=name, ylabel=literal(metric), yscale=scale_for(scores), xmargin=0.1)
        axes.grid(alpha=0.3)
    figure.savefig(file, dpi=110)
