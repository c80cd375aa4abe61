"""What a sweep shows: the table, leaderboard.csv, seeds.csv and the best trial."""

import functools
import os
import shlex
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

from rich.live import Live
from rich.table import Table
from rich.text import Text

from isotrain.commands.several import REPLICATES
from isotrain.commands.sweeping import plots
from isotrain.commands.sweeping.space import Point, label, value_of
from isotrain.commands.sweeping.sweep import Sweep
from isotrain.commands.sweeping.trial import Trial
from isotrain.config.overrides import as_typed
from isotrain.config.secrets import masked_text
from isotrain.errors import headline
from isotrain.tracking.figures import GridPoint, draw_grid
from isotrain.tracking.media import csv_text
from isotrain.tracking.table import shown, table_of, wide_console

Rows = list[dict[str, Any]]

_REDRAW_SECONDS = 60  # a plot takes as long as a small trial


def cause(trial: Trial) -> str:
    if trial.other_code:
        return trial.other_code
    if (trial.status == "finished" or trial.waits) and trial.score is None:
        return "The metric is missing or not finite."
    return headline(trial.error or "")


def to_csv(columns: Sequence[str], rows: Rows) -> str:
    return csv_text([columns, *([row[column] for column in columns] for row in rows)])


@functools.cache
def _value(text: str) -> Any:
    value = value_of(text)
    if type(value) in (int, float):
        return value
    return masked_text(value if isinstance(value, str) else text)


class Report:
    """Keeps the files current, and the table on a terminal; elsewhere, prints a line per event."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._metric = sweep, sweep.objective.metric
        self._keys = [key.lstrip("+") for key in sweep.space.keys]
        stop = ["step"] if sweep.settings.min_steps else []
        self._columns = ["trial", "status", *stop, *self._keys, self._metric]
        self._console = wide_console()
        # No thread and no redirection, which a forked trial would inherit.
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._drawn = time.monotonic()

    def __enter__(self) -> "Report":
        sweep = self._sweep
        ended = sum(trial.ended or trial.status == "pruned" for trial in sweep.trials)
        by_best = sweep.objective.is_monitor and sweep.objective.rank_by == "best"
        which = ", by its best value," if by_best else ""
        self.say(
            f"{sweep.length} trials to {sweep.objective.direction} {self._metric}{which} in "
            f"{sweep.folder.path}" + (f"; {ended} have ended already" if ended else "")
        )
        if self._console.is_terminal:
            self._live.start()
        self._write()
        return self

    def say(self, text: str) -> None:
        self._console.print(Text(masked_text(text)), soft_wrap=True)

    def changed(self, trial: Trial) -> None:
        self._write()
        if not self._console.is_terminal:
            result = (
                cause(trial)
                if trial.score is None or trial.status == "running"
                else f"{self._metric} {trial.score:.4f}"
            )
            status = trial.status + f" at update {trial.step}" * trial.waits
            self.say(f"Trial {trial.number} {status}: {label(trial.point)}  {result}".strip())
        if trial.score is not None and time.monotonic() > self._drawn + _REDRAW_SECONDS:
            self._draw()

    def tick(self) -> None:
        if self._console.is_terminal:
            trials = sorted(self._sweep.ranked(), key=lambda trial: trial.status != "running")
            rows = [self._row(trial) for trial in trials[: max(1, self._console.height - 6)]]
            for row in rows:
                if row["status"] == "running":
                    so_far = self._sweep.trials[row["trial"]].results()
                    row["status"] += f", update {so_far.get('step', 0)}"
                    row[self._metric] = so_far.get(self._metric)
            table = _table(["trial", "status", *self._keys, self._metric], rows)
            ended = sum(trial.ended or trial.status == "pruned" for trial in trials)
            table.caption = f"{ended} of {self._sweep.length} ended"
            self._live.update(table, refresh=True)

    def __exit__(self, *_: object) -> None:
        self._live.stop()
        self._write()
        if not (ranked := self._sweep.ranked()):
            return
        self._console.print(_table(self._columns, [self._row(trial) for trial in ranked]))
        if seeds := self._over_seeds():
            self._console.print(_table(list(seeds[0]), seeds))
        for trial in ranked:
            if cause(trial):
                self.say(f"Trial {trial.number} ({label(trial.point)}): {cause(trial)}")
        self._draw()
        if trials := self._best_setting():
            best, mean = trials[0], statistics.fmean(_scores(trials))
            of_setting = f", of the setting with the best mean, {mean:.4f}" * (len(trials) > 1)
            self.say(
                f"Best: trial {best.number}, {self._metric} {best.score:.4f}{of_setting}. "
                "To run it again:"
            )
            self.say(f"  {self._command(best)}")
            self.say(f"The leaderboard, the plots and best.yaml are in {self._sweep.folder.path}")

    def _best_setting(self) -> list[Trial]:
        """Its scored trials, best first. There are none until one has finished."""
        settings = self._sweep.ranked_settings()
        if not settings or settings[0][0].waits:
            return []
        return [trial for trial in settings[0] if trial.score is not None]

    def _row(self, trial: Trial) -> dict[str, Any]:
        return {
            "trial": trial.number,
            "status": trial.status,
            "step": trial.step,
            **{key.lstrip("+"): _value(text) for key, text in trial.point.items()},
            self._metric: trial.score,
            "folder": str(trial.folder.path),
            "error": cause(trial),
        }

    def _over_seeds(self) -> Rows:
        """The mean and spread of each point over its seeds or folds, best first."""
        if not (repeated := [key for key in self._keys if key in REPLICATES]):
            return []
        count = {"seed": "seeds", "data.fold": "folds"}.get(" ".join(repeated), "runs")
        kept = [c for c in self._columns if c not in (*repeated, "trial", "status", self._metric)]
        rows = []
        for trials in self._sweep.ranked_settings():
            scores = _scores(trials)
            row = {column: self._row(trials[0])[column] for column in kept}
            row |= {count: len(scores), "failed": sum(bool(cause(t)) for t in trials)}
            row["mean"] = statistics.fmean(scores)
            row["std"] = statistics.stdev(scores) if len(scores) > 1 else None
            rows.append(row)
        return rows

    def _command(self, trial: Trial) -> str:
        sweep = self._sweep
        overrides = [as_typed(masked_text(text)) for text in sweep.space.overrides(trial.point)]
        if sweep.parent:
            origin = [str(sweep.parent.path), "--checkpoint", str(sweep.start)]
            return shlex.join(["isotrain", "branch", *origin, *overrides, "-cd", str(sweep.conf)])
        script = os.path.join(os.path.dirname(sys.argv[0]), "train.py")
        program = ["python", script] if sys.argv[0].endswith("sweep.py") else ["isotrain", "train"]
        return shlex.join([*program, *overrides, "--config-path", str(sweep.conf)])

    def _write(self) -> None:
        folder, ranked = self._sweep.folder, self._sweep.ranked()
        columns = [*self._columns, "folder", "error"]
        folder.write("leaderboard.csv", to_csv(columns, [self._row(trial) for trial in ranked]))
        if seeds := self._over_seeds():
            folder.write("seeds.csv", to_csv(list(seeds[0]), seeds))
        for best in self._best_setting()[:1]:
            folder.write("best.yaml", (best.folder.path / "config.yaml").read_text("utf-8"))
            folder.write("best.sh", f"{self._command(best)}\n")

    def _draw(self) -> None:
        scored = [trial for trial in self._sweep.ranked() if trial.score is not None]
        if scored:
            path, names = self._sweep.folder.path, {t.number: _short(t.point) for t in scored}
            plots.curves(scored, names, self._sweep.objective.logged_name, path / "curves.png")
            varied = [key for key in self._keys if key not in REPLICATES]
            finished = not any(trial.waits for trial in scored)
            if len(varied) == 2 and not self._sweep.space.intervals and finished:
                mode = self._sweep.objective.direction[:3]
                points = [
                    GridPoint([self._row(trials[0])[key] for key in varied], _scores(trials))
                    for trials in self._sweep.ranked_settings()
                ]
                draw_grid(points, varied, self._metric, mode, path / "keys.png")
            elif self._keys:
                rows = [self._row(trial) for trial in scored]
                plots.keys(rows, self._keys, self._metric, path / "keys.png")
        self._drawn = time.monotonic()


def _scores(trials: list[Trial]) -> list[float]:
    return [trial.score for trial in trials if trial.score is not None]


def _short(point: Point) -> str:
    return ", ".join(shown(_value(text)) for text in point.values())


def _table(columns: Sequence[str], rows: Rows) -> Table:
    return table_of(columns, ([row[column] for column in columns] for row in rows))
