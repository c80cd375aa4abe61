"""A sweep's folder: which trials it has, how each stands, and which commands continue it."""

import dataclasses
import itertools
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrain.commands.sweeping import search
from isotrain.commands.sweeping.space import Interval, Point, Settings, Space, grid
from isotrain.config import Config
from isotrain.config.compose import compose
from isotrain.errors import UserError, suggest
from isotrain.runs import resume
from isotrain.runs.folder import RunFolder
from isotrain.tracking.metrics import read_rows

FORMAT = 1
SEARCH_TRIALS = 20


@dataclass
class Trial:
    number: int
    point: Point
    folder: RunFolder
    error: str | None = None
    status: str = "pending"  # until it starts; then as in summary.json
    score: float | None = None

    @property
    def ended(self) -> bool:
        return self.status in ("finished", "failed")

    def results(self) -> dict[str, Any]:
        """The last value of everything that the run measured."""
        rows = read_rows(self.folder.path / "metrics.jsonl")
        if self.status != "running":  # until the end, the summary lags behind
            rows.append(self.folder.summary)
        measured = (int, float, type(None))
        return {k: v for row in rows for k, v in row.items() if type(v) in measured}

    def refresh(self, metric: str) -> None:
        """Read how a trial that is not running stands."""
        summary = self.folder.summary
        status = summary.get("status", "pending")
        if status == "finished":
            self.status, self.error = status, None
            self.score = self.results().get(metric)
        elif self.error or status == "failed":
            self.status, self.error = "failed", self.error or summary.get("error")
        else:
            self.status = "pending" if status == "pending" else "interrupted"


class Sweep:
    def __init__(self, path: Path, settings: Settings, space: Space, conf: Path) -> None:
        """Read what the folder holds, if anything. Nothing is written before `save`."""
        self.folder, self.settings, self.space, self.conf = RunFolder(path), settings, space, conf
        self.saved = self.folder.read_json("sweep.json")
        if self.saved and (version := self.saved.get("format")) != FORMAT:
            raise UserError(f"{path} has sweep format {version}; this version reads {FORMAT}.")
        self.status = self.saved.get("status", "running")
        self.trials: list[Trial] = []
        for record in self.saved.get("trials", []):
            self.add(**record).refresh(settings.metric)
        self._configs: dict[tuple[str, ...], Config] = {}

    @property
    def length(self) -> int:
        default = SEARCH_TRIALS if self.space.intervals else self.space.size
        return int(min(self.settings.trials or default, self.space.size))

    def add(self, point: Point, error: str | None = None) -> Trial:
        number = len(self.trials)
        folder = RunFolder(self.folder.path / f"trial-{number:03}")
        self.trials.append(Trial(number, point, folder, error))
        return self.trials[-1]

    def save(self) -> None:
        record = {
            "format": FORMAT,
            "status": self.status,
            "settings": dataclasses.asdict(self.settings),
            "space": dataclasses.asdict(self.space),
            "trials": [{"point": trial.point, "error": trial.error} for trial in self.trials],
        }
        self.folder.write_json("sweep.json", record)

    def config(self, overrides: list[str]) -> Config:
        if (key := tuple(overrides)) not in self._configs:
            self._configs[key] = compose(overrides, conf=self.conf)
        return self._configs[key]

    def loss(self, trial: Trial) -> float:
        """Less is better, and a failure is worst."""
        if trial.score is None:
            return math.inf
        return trial.score if self.settings.direction == "minimize" else -trial.score

    def ranked(self) -> list[Trial]:
        return sorted((trial for trial in self.trials if trial.status != "pending"), key=self.loss)

    def fill_grid(self) -> None:
        known = {frozenset(trial.point.items()) for trial in self.trials}
        new = (point for point in grid(self.space.lists) if frozenset(point.items()) not in known)
        for point in itertools.islice(new, self.length - len(self.trials)):
            self.add(point)

    def next_trial(self) -> Trial | None:
        """The one to start now. A search draws it, and records it before it runs."""
        for trial in self.trials:
            if trial.status in ("pending", "interrupted"):
                return trial
        earlier = self.trials[: search.trials_to_wait_for(self.settings, len(self.trials))]
        if len(self.trials) >= self.length or not all(trial.ended for trial in earlier):
            return None
        drawn, losses = [trial.point for trial in self.trials], list(map(self.loss, earlier))
        trial = self.add(search.draw(self.space, self.settings, drawn, losses))
        self.save()
        return trial

    def is_hopeless(self) -> bool:
        statuses = [trial.status for trial in self.trials]
        limit = min(self.settings.give_up_after, self.length)
        return "finished" not in statuses and statuses.count("failed") >= limit

    def check_metric(self) -> None:
        """Which metrics a run has is known only when one has finished."""
        finished = [trial for trial in self.trials if trial.status == "finished"]
        if finished and all(trial.score is None for trial in finished):
            names, metric = finished[0].results(), self.settings.metric
            if metric not in names:
                raise UserError(
                    f"sweep.metric={metric}: trial {finished[0].number} has no such metric. "
                    f"{suggest(metric, names)} The trials so far are kept."
                )

    def differences(self) -> list[str]:
        """How the command differs from the saved one, other than by extending it."""
        if not self.saved:
            return []
        old, new = self.saved["space"], self.space
        spans = {key: Interval(**span) for key, span in old["intervals"].items()}
        old = Space(old["fixed"], old["lists"], spans)
        # A misspelt metric has ranked nothing, and may be corrected.
        was = self.saved["settings"]
        ranked = any(was["metric"] in trial.results() for trial in self.trials)
        names = ["metric", "direction"] * ranked + ["sampler", "seed"] * bool(spans)
        now = dataclasses.asdict(self.settings)
        changes = [f"sweep.{n}: {was[n]} -> {now[n]}" for n in names if was[n] != now[n]]
        for key in dict.fromkeys([*old.keys, *new.intervals]):
            grew = key in old.lists and set(old.lists[key]) <= set(new.lists.get(key, ()))
            if not grew and old.written(key) != new.written(key):
                changes.append(f"{key}: {old.written(key)} -> {new.written(key)}")
        if not changes and self.length < len(self.trials):
            changes.append(f"sweep.trials: {len(self.trials)} -> {self.length}")
        if not changes and (old.fixed, old.keys) != (new.fixed, new.keys):
            changes = [change for trial in self.trials for change in self._place(trial, old)]
        return list(dict.fromkeys(changes))

    def _place(self, trial: Trial, old: Space) -> list[str]:
        """Give a trial its values of keys that have become lists. Returns what does not fit."""
        try:
            before = self.config(old.overrides(trial.point))
        except UserError:  # a drawn point that was never valid
            before = None

        def distance(point: Point) -> tuple[list[str], int]:
            if before is None:
                return [], 0
            after = self.config(self.space.overrides(point))
            return [*resume.differences(after, before).values()], len(
                resume.changed_keys(after, before)
            )

        added = {key: values for key, values in self.space.lists.items() if key not in old.keys}
        points = [trial.point | more for more in grid(added)]
        trial.point = min(points, key=lambda point: (len(distance(point)[0]), distance(point)[1]))
        return distance(trial.point)[0]


def check_place(path: Path) -> None:
    """Refuse a folder that holds something other than a sweep."""
    if path.is_file():
        raise UserError(f"sweep.dir={path} is a file.")
    if path.is_dir() and not (path / "sweep.json").exists():
        ours = (".lock", "sweep.json.tmp", ".DS_Store", "lost+found")
        if others := sorted(set(os.listdir(path)) - set(ours)):
            raise UserError(
                f"sweep.dir={path} is not a sweep, and holds other files ({others[0]}). "
                "Name a new or empty folder."
            )
