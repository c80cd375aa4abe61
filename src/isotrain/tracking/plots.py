"""curves.png."""

from pathlib import Path

from isotrain.tracking.metrics import Row


def plot_curves(rows: list[Row], file: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen

    figure = Figure(figsize=(11, 3.2))
    figure.subplots_adjust(left=0.05, right=0.98, bottom=0.15, top=0.9, wspace=0.25)
    panels = {"loss": ("train/loss", "val/loss"), "rate": ("lr",), "gradient norm": ("grad_norm",)}
    for axes, (title, names) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for name in names:
            if points := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
                marked = name.startswith("val/") or len(points) == 1
                axes.plot(*zip(*points, strict=True), "o-" if marked else "-", ms=3, label=name)
        axes.set(title=title, xlabel="update")
        axes.grid(alpha=0.3)
        if len(axes.lines) > 1:
            axes.legend(frameon=False)
    figure.savefig(file, dpi=110)
