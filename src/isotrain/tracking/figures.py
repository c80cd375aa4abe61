"""Figures of several runs: curves with bands, and a metric against the keys that were varied."""

import statistics
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from isotrain.files import replacing
from isotrain.tracking.plots import Curve, literal, scale_for

AXES = {"step": "update", "samples": "samples", "tokens": "tokens", "time": "training time (s)"}
_COLOURS, _DASHES = 10, ("-", "--", ":")  # together, as many lines as can be told apart
_STYLE: dict[str, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals refuse matplotlib's default Type 3 fonts
}


class GridPoint(NamedTuple):
    keys: list[Any]  # the setting's value of each varied key
    values: list[float]  # the metric, for each seed or fold


def draw_curves(
    panels: dict[str, dict[str, list[Curve]]],
    x: str,
    file: Path,
    title: str = "",
    stopped: Collection[str] = (),
    most_named: int = _COLOURS * len(_DASHES),
) -> None:
    """For each metric and label, the mean of the curves, in a band of one standard deviation.

    Labels beyond `most_named` are grey. A cross marks the end of those that were `stopped`.
    """
    import matplotlib
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    drawn = [name for name, lines in panels.items() if any(map(any, lines.values()))]
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(3.6 * len(drawn or [0]), 2.9), layout="constrained")
        handles = {}
        for column, name in enumerate(drawn, 1):
            axes: Any = figure.add_subplot(1, len(drawn), column)
            for place, (label, curves) in enumerate(panels[name].items()):
                style = {"color": "0.8", "zorder": 1}
                if named := place < most_named:
                    style = {"color": f"C{place}", "ls": _DASHES[place // _COLOURS]}
                    style["zorder"] = 3 - place / most_named
                if (line := _draw_band(axes, curves, style, label in stopped)) and named:
                    handles[literal(label)] = line
            axes.set_yscale(scale_for([y for line in axes.lines for y in line.get_ydata()]))
            axes.set(xlabel=AXES[x], ylabel=literal(name))
            axes.locator_params(axis="x", nbins=5, integer=x != "time", steps=[1, 2, 5, 10])
            axes.ticklabel_format(axis="x", scilimits=(-3, 5), useMathText=True)
        if handles:
            axes.legend(
                handles.values(), handles, title=title, loc="upper left", bbox_to_anchor=(1.02, 1)
            ).set_in_layout(False)
        _save(figure, file)


def _draw_band(axes: Any, curves: list[Curve], style: dict[str, Any], stopped: bool) -> Any:
    """Over the stretch that all the curves cover: a mean of ever fewer would jump."""
    import numpy as np

    if not (curves := [curve for curve in curves if curve]):
        return None
    start, end = max(map(min, curves)), min(map(max, curves))
    places = sorted({place for curve in curves for place in curve if start <= place <= end})
    values = np.array([np.interp(places, list(curve), list(curve.values())) for curve in curves])
    mean, marker = values.mean(0), "o" if max(map(len, curves)) < 20 else None
    (line,) = axes.plot(places, mean, lw=1.3, marker=marker, ms=2.5, **style)
    if len(curves) > 1:
        std = values.std(0, ddof=1)
        axes.fill_between(places, mean - std, mean + std, color=style["color"], alpha=0.2, lw=0)
    if stopped:
        axes.plot(places[-1:], mean[-1:], "x", color=style["color"], ms=7)
    return line


def draw_grid(
    points: list[GridPoint], keys: Sequence[str], metric: str, mode: str | None, file: Path
) -> None:
    """The metric against one key, with a line for each value of the other, if there are two.

    Bars are one standard deviation. With a `mode`, a star marks each line's best point.
    """
    import matplotlib
    from matplotlib.figure import Figure

    columns = [[point.keys[index] for point in points] for index in range(len(keys))]
    numeric = [all(type(value) in (int, float) for value in column) for column in columns]
    # Along the axis goes a number, and of two numbers that with more values.
    along = max(range(len(keys)), key=lambda i: (numeric[i], len(set(map(str, columns[i])))))
    other = 1 - along if len(keys) == 2 else None
    if other is not None and numeric[other]:
        points = sorted(points, key=lambda point: point.keys[other])
    lines: dict[str, dict[Any, list[float]]] = {}
    for point in points:
        place = point.keys[along] if numeric[along] else literal(str(point.keys[along]))
        label = "" if other is None else literal(str(point.keys[other]))
        lines.setdefault(label, {})[place] = point.values

    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(3.9, 2.9), layout="constrained")
        axes = figure.add_subplot()
        for number, (label, line) in enumerate(lines.items()):
            places = sorted(line) if numeric[along] else list(line)
            means = [statistics.fmean(line[place]) for place in places]
            stds = [statistics.stdev(line[p]) if len(line[p]) > 1 else 0 for p in places]
            style = "o-" if numeric[along] else "o:"
            axes.errorbar(places, means, stds, fmt=style, c=f"C{number}", ms=3, lw=1.3, label=label)
            if mode:
                best = means.index(max(means) if mode == "max" else min(means))
                axes.plot(places[best], means[best], "*", c=f"C{number}", ms=12, mec="k", mew=0.5)
        if numeric[along]:
            axes.set_xscale(scale_for(columns[along]))
            if len(ticks := sorted(set(columns[along]))) <= 7:
                axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
                axes.set_xticks([], minor=True)
        axes.set_yscale(scale_for([statistics.fmean(point.values) for point in points]))
        axes.set(xlabel=literal(keys[along]), ylabel=literal(metric))
        if other is not None:
            legend = axes.legend(title=keys[other], loc="upper left", bbox_to_anchor=(1.02, 1))
            legend.set_in_layout(False)
        _save(figure, file)


def _save(figure: Any, file: Path) -> None:
    """The page grows by the legends, so that long labels never squeeze the panels."""
    legends = [axes.get_legend() for axes in figure.axes if axes.get_legend()]
    whole = [*figure.get_default_bbox_extra_artists(), *legends]
    kind = file.suffix.lower().removeprefix(".")
    with replacing(file) as draft:
        figure.savefig(draft, format=kind, dpi=200, bbox_inches="tight", bbox_extra_artists=whole)
