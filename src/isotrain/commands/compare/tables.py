"""The table of settings, on the terminal and as CSV or Markdown."""

import json
import re
import statistics
from pathlib import Path
from typing import Any

from isotrain.commands.compare.settings import Setting, heading
from isotrain.commands.compare.verdict import Difference
from isotrain.files import replacing
from isotrain.tracking.media import csv_text
from isotrain.tracking.table import shown, table_of, wide_console


def counts(setting: Setting) -> dict[str, Any]:
    """What was trained, and on how much. With early stopping the lengths are means."""
    statuses = dict.fromkeys(str(run.summary.get("status")) for run in setting.counted)
    found: dict[str, Any] = {"runs": len(setting.counted), "status": ", ".join(statuses)}
    for name in ("step", "parameters", "samples", "tokens"):
        values = [run.summary.get(name) for run in setting.counted]
        found[name] = None if None in values else round(statistics.fmean(values))  # type: ignore[arg-type]
    return found


def result(setting: Setting, metric: str) -> str | None:
    mean, std = setting.mean_and_std(metric)
    if mean is None:
        return None
    count, runs = len(setting.values(metric)), setting.counted
    text = shown(mean) if std is None else f"{shown(mean)} ± {std:.2g}"
    if metric.startswith("best ") and len(runs) == 1:
        text += f" at {runs[0].summary['best_step']}"
    return text + f" ({count} of {len(runs)} runs)" * (count < len(runs))


def row_of(
    setting: Setting, keys: list[str], metrics: list[str], differences: dict[str, Difference]
) -> dict[str, Any]:
    row = {"setting": setting.label} | {heading(key): setting.key(key) for key in keys}
    row |= counts(setting)
    for metric in metrics:
        row[metric], row[f"{metric}_std"] = setting.mean_and_std(metric)
    for metric, found in differences.items():
        row |= {f"{metric}_diff": found.mean, f"{metric}_diff_low": found.low}
        row[f"{metric}_diff_high"] = found.high
    return row


def write(rows: list[dict[str, Any]], file: Path) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    grid = [columns, *([_plain(row.get(name)) for name in columns] for row in rows)]
    if file.suffix.lower() == ".csv":
        text = csv_text(grid)
    else:
        head, *body = ([_markdown(cell) for cell in line] for line in grid)
        text = "".join(f"| {' | '.join(line)} |\n" for line in [head, ["---"] * len(head), *body])
    with replacing(file) as draft:
        draft.write_bytes(text.encode())


def _plain(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value


def _markdown(cell: Any) -> str:
    text = " ".join(shown(cell).splitlines())
    # An underscore inside a word is no emphasis.
    return re.sub(r"[\\|*`<>\[\]$&~]|\b_|_\b", r"\\\g<0>", text)


def show(title: str, names: list[str], cells: dict[str, list[Any]]) -> None:
    print(title)
    grid = [["", *names], *([key, *values] for key, values in cells.items())]
    if len(names) > len(cells):  # the longer side goes down the page
        grid = [list(row) for row in zip(*grid, strict=True)]
    if cells:
        wide_console().print(table_of(grid[0], grid[1:]), "")
