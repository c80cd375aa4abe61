"""`isotrain compare`: tables, verdicts and figures. It imports none of the runs' code."""

import argparse
import itertools
import os
from pathlib import Path

from isotrain.commands import COMMANDS
from isotrain.commands.compare import tables
from isotrain.commands.compare.run import Run, add_evaluations
from isotrain.commands.compare.settings import (
    Setting,
    add_code,
    differing_keys,
    group,
    heading,
    label,
)
from isotrain.commands.compare.verdict import Difference, difference, parting
from isotrain.commands.output import add_force, check_output
from isotrain.commands.several import runs_in
from isotrain.config.direction import known_mode
from isotrain.errors import UserError, suggest
from isotrain.launch import console
from isotrain.tracking import figures
from isotrain.tracking.table import shown


def main(arguments: list[str]) -> None:
    args = _parse(arguments)
    console.setup(speaks=True)
    folders = runs_in(args.runs)
    above = os.path.commonpath([folder.path.parent for folder in folders])
    runs = [Run(folder, str(folder.path.relative_to(above))) for folder in folders]
    notes = add_evaluations(runs)
    add_code(runs)
    settings, keys = group(runs)
    varied = label(settings, keys)

    metrics = list(dict.fromkeys(metric for run in runs for metric in run.metrics))
    metric = args.metric or runs[0].config.checkpoint.monitor
    for run in runs:  # such as grad_norm, which has a curve and a last value too
        if metric not in metrics and (curve := run.curve(metric)):
            run.metrics[metric] = curve[max(curve)]
    if not any(metric in run.metrics for run in runs):
        if args.metric:
            logged = [*metrics, *(key for run in runs for row in run.rows for key in row)]
            raise UserError(f"No run has logged {metric}. {suggest(metric, dict.fromkeys(logged))}")
        metric = "train/loss"
    metrics += [metric] * (metric not in metrics)

    has_grid = len(varied) in (1, 2) and len(settings) > 2
    curves_file, grid_file = _figure_files(args.output)
    for file in filter(None, [curves_file, grid_file if has_grid else None, args.table]):
        check_output(file, args.force, [run.config for run in runs])
    panels = dict.fromkeys(["train/loss", metric])
    curves = {
        panel: {s.label: [run.curve(panel, args.x) for run in s.counted] for s in settings}
        for panel in panels
    }

    _show_differences(runs, settings)
    _show_results(settings, metrics, notes)
    differences = _show_verdicts(settings, metric, metrics)
    for run in runs[1:]:
        if run.replicate == runs[0].replicate:
            print(f"{run.name} and {runs[0].name}: {parting(run, runs[0])}")
    if args.table:
        pairs = zip(settings, differences, strict=True)
        tables.write([tables.row_of(s, keys, metrics, found) for s, found in pairs], args.table)
        print(f"The table is in {args.table}")
    figures.draw_curves(curves, args.x, curves_file)
    print(f"The curves are in {curves_file}")
    if has_grid and (points := _points(settings, varied, metric)):
        own = runs[0].config.checkpoint
        mode = own.mode if metric == own.monitor and own.mode != "auto" else known_mode(metric)
        figures.draw_grid(points, list(map(heading, varied)), metric, mode, grid_file)
        print(f"{metric} against {' and '.join(map(heading, varied))} is in {grid_file}")


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("isotrain compare", description=COMMANDS["compare"][2])
    parser.add_argument("runs", nargs="+", metavar="RUN_OR_SWEEP", help="the first is the baseline")
    parser.add_argument("--metric", help="what to judge and draw (default: the monitor)")
    parser.add_argument("--table", type=_file, help="a .csv or .md file, with a row per setting")
    parser.add_argument("--x", choices=list(figures.AXES), default="step", help="the curves' axis")
    parser.add_argument("--output", "-o", type=_file, help="the figure: .png, .svg or .pdf")
    add_force(parser)
    args = parser.parse_intermixed_args(arguments)
    if args.output and args.output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"-o {args.output}: the plot's name must end in .png, .svg or .pdf.")
    if args.table and args.table.suffix.lower() not in (".csv", ".md"):
        raise UserError(f"--table {args.table}: the name must end in .csv or .md.")
    return args


def _file(text: str) -> Path:
    return Path(text).expanduser()


def _figure_files(asked: Path | None) -> tuple[Path, Path]:
    """For the curves, and for the metric against the keys. Unasked, nothing is replaced."""
    free = (Path("compare.png" if n == 1 else f"compare-{n}.png") for n in itertools.count(1))
    pairs = ((file, file.with_stem(f"{file.stem}-keys")) for file in ([asked] if asked else free))
    return next(pair for pair in pairs if asked or not any(file.exists() for file in pair))


def _show_differences(runs: list[Run], settings: list[Setting]) -> None:
    differing = differing_keys(runs)
    experiment = [key for key in differing if any(run.is_experiment(key) for run in runs)]
    for run in runs:
        run.keys |= {f"version of {k}": v for k, v in run.summary.get("versions", {}).items()}
        run.keys["commit"] = run.summary.get("git_commit")
        run.keys["parameters"] = run.summary.get("parameters")
    software = [key for key in differing_keys(runs) if key not in differing]
    if "parameters" in software:
        software.remove("parameters")
        experiment.append("parameters")
    layout = [key for key in differing if key not in experiment]
    parts = {"The experiment": experiment, "The layout and reporting": layout}
    for title, keys in (parts | {"The libraries and the commit": software}).items():
        cells = {heading(key): [_distinct(setting, key) for setting in settings] for key in keys}
        verdict = f"{len(keys)} key(s) differ" if keys else "the same"
        tables.show(f"{title}: {verdict}", list(map(_name, settings)), cells)
    if unknown := [run.name for run in runs if "code" not in run.summary]:
        print(f"The code is not compared for {', '.join(unknown)}: it was not recorded.")


def _distinct(setting: Setting, key: str) -> str:
    values = (shown(run.keys.get(key, "unset"), "null") for run in setting.runs)
    return ", ".join(dict.fromkeys(values))


def _name(setting: Setting) -> str:
    return setting.runs[0].name if len(setting.runs) == 1 else setting.label


def _show_results(settings: list[Setting], metrics: list[str], notes: list[str]) -> None:
    counts = list(map(tables.counts, settings))
    cells = {key: [found[key] for found in counts] for key in counts[0]}
    cells |= {metric: [tables.result(s, metric) for s in settings] for metric in metrics}
    cells = {key: values for key, values in cells.items() if set(values) != {None}}
    tables.show("Results", list(map(_name, settings)), cells)
    print("train/ is the last batch alone. loss_mean is over the updates since the row before.")
    for setting in settings:
        for run in (run for run in setting.runs if run not in setting.counted):
            print(f"{run.name} is left out of the means: it is {run.summary.get('status')}.")
    for note in notes:
        print(note)


def _show_verdicts(
    settings: list[Setting], metric: str, metrics: list[str]
) -> list[dict[str, Difference]]:
    """For the metric, and for the same on the test split. Each setting against the first."""
    base, *others = settings
    on_test = metric.replace("val/", "test/", 1)
    judged = [name for name in metrics if name == metric or name.partition(" [")[0] == on_test]
    found: list[dict[str, Difference]] = [{} for _ in settings]
    for name, (place, setting) in itertools.product(judged, enumerate(others, 1)):
        ours, theirs = setting.values(name), base.values(name)
        if ours and theirs and setting.counted[0].finished and base.counted[0].finished:
            found[place][name] = gap = difference(ours, theirs)
            print(f"{name}, {_name(setting)} minus {_name(base)}: {gap}")
    return found


def _points(settings: list[Setting], keys: list[str], metric: str) -> list[figures.GridPoint]:
    """A setting that has not finished has no place beside those that have."""
    return [
        figures.GridPoint([setting.key(key) for key in keys], values)
        for setting in settings
        if setting.counted[0].finished and (values := list(setting.values(metric).values()))
    ]
