"""`isotrain compare`: how runs differ. It reads their files, and imports none of their code."""

import argparse
import math
import os
import sys
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from isotrain.commands import COMMANDS
from isotrain.config import flatten
from isotrain.config.direction import known_mode
from isotrain.errors import UserError, suggest
from isotrain.files import writing
from isotrain.launch import console
from isotrain.runs.folder import RunFolder
from isotrain.runs.resume import is_experiment
from isotrain.tracking.metrics import read_rows
from isotrain.tracking.plots import plot_runs

ROUNDING = 1e-4  # a relative difference beyond this is more than another order of adding
_NEVER_SHOWN = ("run_dir", "choices.", "interpolations.", "logger.name", "logger.id")


class _Run:
    def __init__(self, path: Path, name: str) -> None:
        folder, self.name = RunFolder(path), name
        self.config, self.summary = folder.config(), folder.summary
        self.rows = read_rows(folder.path / "metrics.jsonl")
        # The config may say `auto`, and a path may be another one to the same data.
        self.keys = flatten(self.config.plain())
        self.keys |= {key: self.summary.get(key) for key in ("num_processes", "device")}
        self.keys["data.content"] = str(folder.read_json("data.json").get("fingerprint"))[:8]

    def curve(self, metric: str) -> dict[int, float]:
        return {row["step"]: row[metric] for row in self.rows if row.get(metric) is not None}

    def final_and_best(self, metric: str) -> list[Any]:
        curve, own = self.curve(metric), self.config.checkpoint
        mode = own.mode if metric == own.monitor and own.mode != "auto" else known_mode(metric)
        final = self.summary.get(metric, curve[max(curve)] if curve else None)
        final = final and f"{final:.5g}"
        if not (curve and mode):
            return [final, None]
        step = (max if mode == "max" else min)(curve, key=curve.__getitem__)
        return [final, f"{curve[step]:.5g} at {step}"]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("isotrain compare", description=COMMANDS["compare"][2])
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", help="a run's or a sweep's folder")
    parser.add_argument("--metric", help="what to plot beside train/loss (default: the monitor)")
    parser.add_argument("--output", "-o", type=Path, default=Path("compare.png"), help="the plot")
    args = parser.parse_intermixed_args(arguments)
    console.setup(speaks=True)
    if args.output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"-o {args.output}: the plot's name must end in .png, .svg or .pdf.")
    runs = _open(args.runs)
    logged = list(dict.fromkeys(name for run in runs for row in run.rows for name in row))
    if args.metric and args.metric not in logged:
        raise UserError(f"No run has logged {args.metric}. {suggest(args.metric, logged)}")

    keys = dict.fromkeys(
        key for run in runs for key in run.keys if not key.startswith(_NEVER_SHOWN)
    )
    differing = [key for key in keys if len({repr(run.keys.get(key)) for run in runs}) > 1]
    experiment = [key for key in differing if any(is_experiment(key, run.config) for run in runs)]
    layout = [key for key in differing if key not in experiment]
    for title, shown in (("The experiment", experiment), ("The layout and reporting", layout)):
        cells = {key: [run.keys.get(key, "unset") for run in runs] for key in shown}
        _show(f"{title}: {f'{len(shown)} key(s) differ' if shown else 'the same'}", runs, cells)

    results = {key: [run.summary.get(key) for run in runs] for key in ("status", "step")}
    for metric in ["train/loss", *(name for name in logged if name.startswith("val/"))]:
        finals, bests = zip(*(run.final_and_best(metric) for run in runs), strict=True)
        results |= {metric: list(finals)} | ({f"best {metric}": list(bests)} if any(bests) else {})
    _show("Results", runs, results)
    for run in runs[1:]:
        print(f"{run.name} and {runs[0].name}: {_parting(run, runs[0])}")
    with writing(args.output):
        metric = args.metric or runs[0].config.checkpoint.monitor
        plot_runs({f" {run.name}": run.rows for run in runs}, metric, args.output)
    print(f"The curves are in {args.output}")


def _open(arguments: list[str]) -> list[_Run]:
    paths = []
    for folder in map(RunFolder, arguments):
        inside = sorted(folder.path.glob("*/config.yaml"), key=lambda f: (len(str(f)), f))
        is_sweep = inside and not folder.saved_config()
        paths += [file.parent for file in inside] if is_sweep else [folder.path]
    paths = list(dict.fromkeys(paths))
    above = os.path.commonpath([path.parent for path in paths])
    return [_Run(path, str(path.relative_to(above))) for path in paths]


def _parting(run: _Run, other: _Run) -> str:
    """Over the updates that both have logged."""
    gaps: dict[int, float] = {}
    for metric in ("train/loss", "val/loss"):
        ours, theirs = run.curve(metric), other.curve(metric)
        for step in ours.keys() & theirs.keys():
            gap = abs(ours[step] - theirs[step]) / (max(abs(ours[step]), abs(theirs[step])) or 1)
            gaps[step] = max(gap, gaps.get(step, 0))
    if not gaps:
        return "they have logged no update in common."
    differ, part = (min((s for s in gaps if gaps[s] > x), default=math.inf) for x in (0, ROUNDING))
    if differ == math.inf:
        return f"the curves are the same, bit for bit, up to update {max(gaps)}."
    if part == math.inf:
        return f"the curves agree within {max(gaps.values()):.0e}, up to update {max(gaps)}."
    earlier = f" Their last digits differ from update {differ}." if differ < part else ""
    return f"the curves part at update {part}.{earlier}"


def _show(title: str, runs: list[_Run], cells: dict[str, list[Any]]) -> None:
    print(title)
    grid = [["", *(run.name for run in runs)], *([key, *values] for key, values in cells.items())]
    if len(runs) > len(cells):  # the longer side goes down the page
        grid = [list(row) for row in zip(*grid, strict=True)]
    texts = [[Text("null" if x is None else str(x)) for x in row] for row in grid]
    table = Table(*(Column(head, overflow="fold") for head in texts[0]), box=box.SIMPLE_HEAD)
    for row in texts[1:]:
        table.add_row(*row)
    if cells:
        Console(width=None if sys.stdout.isatty() else 200).print(table)
