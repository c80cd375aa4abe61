"""A sweep's folder: which trials it has, how each stands, and which commands continue it."""

import dataclasses
import itertools
import json
import os
import statistics
from pathlib import Path
from typing import Any

from isotrain.commands.branch import branch_config
from isotrain.commands.sweeping import halving, objective, search
from isotrain.commands.sweeping.space import Interval, Point, Settings, Space, grid, label, value_of
from isotrain.commands.sweeping.trial import Trial
from isotrain.config import Config, secrets
from isotrain.config.compose import compose
from isotrain.errors import UserError, suggest
from isotrain.files import DRAFT
from isotrain.runs import provenance, resume, trust
from isotrain.runs.folder import RunFolder

FORMAT = 1
SEARCH_TRIALS = 20


class Sweep:
    def __init__(self, path: Path, settings: Settings, space: Space, conf: Path) -> None:
        """Read what the folder holds, if anything. Nothing is written before `save`."""
        self.folder, self.space, self.conf = RunFolder(path), space, conf
        originals = {masked: text for text, masked in _masks(space).items()}
        self.saved = _replaced(self.folder.read_json("sweep.json"), originals)
        if self.saved and (version := self.saved.get("format")) != FORMAT:
            raise UserError(f"{path} has sweep format {version}; this version reads {FORMAT}.")
        self._configs: dict[tuple[str, ...], Config] = {}
        self.settings = settings
        was = self.saved.get("settings", {})
        self.is_migrated = self.saved.get("migrated", is_from_earlier_release(self.saved))
        self.parent = RunFolder(settings.branch) if settings.branch else None
        self.start = self.saved["start"] if "start" in self.saved else self._find_start()
        self.monitor = self._find_monitor()
        self.objective = objective.choose(settings, was, *self.monitor)
        self.status = self.saved.get("status", "running")
        self.code: dict[str, str] = {}  # the digests of the user's modules in the ranked trials
        self.trials: list[Trial] = []
        for record in self.saved.get("trials", []):
            point = record["point"]
            unasked = {k: value_of(v) for k, v in point.items() if v not in space.lists.get(k, ())}
            if not all(isinstance(value, int | float) for value in unasked.values()):
                trust.checked(unasked, path / "sweep.json")
            trial = self.add(point, record["error"])
            # Scores that a misspelt metric left empty are read again.
            if was["metric"] == self.objective.metric:
                trial.rungs = record.get("rungs", [])
            self.refresh(trial)

    def _find_start(self) -> int:
        """The update after which the trials begin."""
        if not self.parent or self.settings.checkpoint == 0:
            return 0

        from isotrain.runs.weights import select_weights

        # While the weights are held, a parent that is still training keeps their checkpoint.
        self._held = select_weights(self.parent, self.settings.checkpoint)
        return self._held.step

    def _find_monitor(self) -> list[str]:
        """The trials' checkpoint.monitor and checkpoint.mode."""
        if "monitor" in self.saved and self.saved["space"]["fixed"] == self.space.fixed:
            return self.saved["monitor"]
        point = self.space.probes()[0]
        try:
            settings = self.config(self.space.overrides(point)).checkpoint
        except UserError as error:
            raise UserError(f"With {label(point)}: {error}") from None
        return [settings.monitor, settings.mode]

    def next_rung(self, trial: Trial) -> int | None:
        """The update at which this trial is to pause."""
        first = self.settings.min_steps
        return self.start + first * halving.RATIO ** len(trial.rungs) if first else None

    def refresh(self, trial: Trial) -> None:
        rungs = list(trial.rungs)
        trial.refresh(self.objective, self.next_rung(trial))
        code = trial.folder.summary.get("code", {}) if trial.score is not None else {}
        if others := [
            name for name, digest in code.items() if self.code.get(name, digest) != digest
        ]:
            trial.status, trial.score, trial.rungs = "failed", None, rungs
            trial.other_code = (
                f"It ran another version of {', '.join(others)}, and is not ranked. To run it "
                "again, undo the edit and delete its folder."
            )
        else:
            self.code |= code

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
            "settings": self._settings_in_force(),
            "monitor": self.monitor,
            "start": self.start,
            "migrated": self.is_migrated,
            "space": dataclasses.asdict(self.space),
            "trials": [
                {"point": trial.point, "error": trial.error and secrets.masked_text(trial.error)}
                | ({"rungs": trial.rungs} if trial.rungs else {})
                for trial in self.trials
            ],
        }
        self.folder.write_json("sweep.json", _replaced(record, _masks(self.space)))

    def _settings_in_force(self) -> dict[str, Any]:
        chosen = {key: getattr(self.objective, key) for key in ("metric", "direction", "rank_by")}
        return dataclasses.asdict(self.settings) | chosen | {"overrides": []}  # the space has them

    def config(self, overrides: list[str]) -> Config:
        if (key := tuple(overrides)) not in self._configs:
            if self.parent:
                self._configs[key] = branch_config(self.parent, overrides, str(self.conf))
            else:
                self._configs[key] = compose(overrides, conf=self.conf)
        return self._configs[key]

    def loss(self, trial: Trial, rung: int | None = None) -> float:
        """At a rung, or at its end. Less is better, and a failure is worst."""
        score = trial.rungs[rung] if rung is not None and rung < len(trial.rungs) else trial.score
        return self.objective.as_loss(score)

    def ranked(self) -> list[Trial]:
        """The finished come first, and then the others by how far they got."""

        def place(trial: Trial) -> tuple[Any, ...]:
            return trial.score is None, trial.waits, -trial.step * trial.waits, self.loss(trial)

        return sorted((trial for trial in self.trials if trial.status != "pending"), key=place)

    def ranked_settings(self) -> list[list[Trial]]:
        """The seeds and folds of each setting that has a score, by their mean, best first.

        A mean that leaves failures out would flatter, so such a setting comes after the whole ones.
        """

        def place(trials: list[Trial]) -> tuple[Any, ...]:
            losses = [self.loss(trial) for trial in trials if trial.score is not None]
            waits = trials[0].waits
            return (
                waits,
                -trials[0].step * waits,
                len(losses) < len(trials),
                statistics.fmean(losses),
            )

        groups = halving.by_point(self.ranked())
        return sorted((group for group in groups if group[0].score is not None), key=place)

    def fill_grid(self) -> None:
        known = {frozenset(trial.point.items()) for trial in self.trials}
        new = (point for point in grid(self.space.lists) if frozenset(point.items()) not in known)
        for point in itertools.islice(new, self.length - len(self.trials)):
            self.add(point)

    def next_trial(self) -> Trial | None:
        """The one to start now. A search draws it, and records it before it runs."""
        for trial in self._prune() if self.settings.min_steps else self.trials:
            if not trial.ended and trial.status != "running":
                return trial
        earlier = self.trials[: search.trials_to_wait_for(self.settings, len(self.trials))]
        if len(self.trials) >= self.length or not all(t.has_reached(0) for t in earlier):
            return None
        drawn, losses = [trial.point for trial in self.trials], [self.loss(t, 0) for t in earlier]
        trial = self.add(search.draw(self.space, self.settings, drawn, losses))
        self.save()
        return trial

    def _prune(self) -> list[Trial]:
        """Mark the trials that are out. Returns those that have a rung to reach."""
        due, out = halving.decide(self.trials, self.loss, len(self.trials) >= self.length)
        for trial in out:
            # One that was stopped on its way to a rung is out too, if new points have beaten it.
            if trial.status in ("paused", "interrupted"):
                trial.folder.update_summary({"status": "pruned"})
                self.refresh(trial)
        return due

    def is_hopeless(self) -> bool:
        statuses = [trial.status for trial in self.trials]
        limit = min(self.settings.give_up_after, self.length)
        works = "finished" in statuses or any(trial.rungs for trial in self.trials)
        return not works and statuses.count("failed") >= limit

    def check_metric(self) -> None:
        """Which metrics a run has is known only when one has finished."""
        finished = [trial for trial in self.trials if trial.status == "finished" or trial.waits]
        name = self.objective.logged_name
        if self.settings.min_steps or all(trial.score is None for trial in finished):
            for trial in (trial for trial in finished if trial.score is None):
                if name not in (names := trial.results()):
                    raise UserError(
                        f"Trial {trial.number} has no metric {name} to be ranked by. "
                        f"{suggest(name, names)} Set sweep.metric. The trials so far are kept."
                    )

    def edited_code(self) -> list[str]:
        """The user's modules that differ now from what the ranked trials ran."""
        return provenance.edited_modules(self.code)

    def differences(self) -> list[str]:
        """How the command differs from the saved one, other than by extending it."""
        if not self.saved:
            return []
        old, new = self.saved["space"], self.space
        spans = {key: Interval(**span) for key, span in old["intervals"].items()}
        old = Space(old["fixed"], old["lists"], spans)
        # A misspelt metric has ranked nothing, and may be corrected.
        unsaid = {"pruner": "none", "rank_by": "last", "checkpoint": "last"}
        was = unsaid | {"min_steps": None, "branch": None} | self.saved["settings"]
        ranked = any(was["metric"] in trial.results() for trial in self.trials)
        names = ["metric", "rank_by"] * ranked + ["sampler", "seed"] * bool(spans)
        # A stored direction that goes against the metric's name is corrected.
        names += ["direction"] * (ranked and self.settings.direction != "auto")
        names += ["pruner", "min_steps", "branch", "checkpoint"]
        now = self._settings_in_force()
        changes = [f"sweep.{n}: {was[n]} -> {now[n]}" for n in names if was[n] != now[n]]
        changes += [f"{file}: edited since the trials ran" for file in self.edited_code()]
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


def is_from_earlier_release(saved: dict[str, Any]) -> bool:
    return bool(saved) and "monitor" not in saved


def _masks(space: Space) -> dict[str, str]:
    """How the command's values are stored: without credentials, which the command repeats."""
    typed = [*space.fixed, *itertools.chain(*space.lists.values())]
    return {text: masked for text in typed if (masked := secrets.masked_text(text)) != text}


def _replaced(record: dict[str, Any], texts: dict[str, str]) -> dict[str, Any]:
    whole = json.dumps(record)
    for old, new in texts.items():
        whole = whole.replace(json.dumps(old), json.dumps(new))
    return json.loads(whole)


def check_place(path: Path) -> None:
    """Refuse a folder that holds something other than a sweep."""
    if path.is_file():
        raise UserError(f"sweep.dir={path} is a file.")
    if path.is_dir() and not (path / "sweep.json").exists():
        ours = (".lock", f"sweep.json{DRAFT}", ".DS_Store", "lost+found")
        if others := sorted(set(os.listdir(path)) - set(ours)):
            raise UserError(
                f"sweep.dir={path} is not a sweep, and holds other files ({others[0]}). "
                "Name a new or empty folder."
            )
