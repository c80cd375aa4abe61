"""The curves of one run."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isotrain.tracking.metrics import Row

Curve = dict[float, float]  # a metric's value at each place on the x axis

MOST_PANELS = 18
_LARGEST = ("loss_max", "grad_norm_max")  # they show spikes between the rows


def panels_of(rows: list[Row]) -> dict[str, list[str]]:
    """The names to draw under each title. Training and validation share their metric's panel."""
    panels = {"loss": [], "rate": ["lr"], "gradient norm": ["grad_norm", "grad_norm_max"]}
    for name in (names := dict.fromkeys(name for row in rows for name in row)):
        if name.startswith(("train/", "val/")):
            parts = [part for part in name.split("/")[1:] if not part.isdecimal()] or [name]
            # val/news/loss is a set's loss, and val/recall/cat is one entry of a metric.
            title = (
                parts[-1] if {f"train/{parts[-1]}", f"val/{parts[-1]}"} & set(names) else parts[0]
            )
            panels.setdefault(title, []).append(name)
    panels["loss"].append("loss_max")
    return dict(list(panels.items())[:MOST_PANELS])


def plot_curves(rows: list[Row], file: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    panels = panels_of(rows)
    down = math.ceil(len(panels) / 3)
    figure = Figure(figsize=(11, 3.2 * down))
    margins = {"left": 0.05, "right": 0.98, "bottom": 0.15 / down, "top": 1 - 0.1 / down}
    figure.subplots_adjust(**margins, wspace=0.25, hspace=0.35)
    for place, (title, names) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, 3, place)
        for name in names:
            if points := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
                style = "o-" if name.startswith("val/") or len(points) == 1 else "-"
                faint: Any = {"color": "0.7", "zorder": 1} if name in _LARGEST else {}
                axes.plot(*zip(*points, strict=True), style, ms=3, label=literal(name), **faint)
        axes.set(title=literal(title), xlabel="update")
        axes.grid(alpha=0.3)
        if 1 < len(axes.lines) <= 10:
            axes.legend(frameon=False)
    figure.savefig(file, dpi=110)


def scale_for(values: Sequence[float]) -> str:
    return "log" if values and 0 < 10 * min(values) <= max(values) else "linear"


def literal(text: str) -> str:
    return text.replace("$", r"\$")  # or matplotlib would read it as mathematics
