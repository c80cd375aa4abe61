"""One run, as its files describe it."""

import itertools
from hashlib import sha256
from typing import Any

import numpy as np

from isotrain.commands.several import REPLICATES
from isotrain.config import flatten
from isotrain.errors import UserError
from isotrain.runs.folder import RunFolder
from isotrain.runs.resume import is_experiment
from isotrain.tracking.metrics import read_rows
from isotrain.tracking.plots import Curve

_NEVER_SHOWN = ("run_dir", "interpolations.", "logger.name", "logger.id")


class Run:
    def __init__(self, folder: RunFolder, name: str) -> None:
        self.folder, self.name = folder, name
        self.config, self.summary = folder.config(checked=False), folder.summary
        self.rows = read_rows(folder.path / "metrics.jsonl")
        self.finished = self.summary.get("status") == "finished"
        self.final_step = self.summary.get("step")
        if self.finished:
            self.final_step = self.summary.get("final_step", self.final_step)
        keys = flatten(self.config.stored())
        self.keys = {key: value for key, value in keys.items() if not key.startswith(_NEVER_SHOWN)}
        # The config may say `auto`, and a path may be another one to the same data.
        self.keys |= {key: self.summary.get(key) for key in ("num_processes", "device")}
        data = folder.read_json("data.json")
        content = self.keys["data.content"] = str(data.get("fingerprint"))[:8]
        # What a user's data set makes of its files may follow the seed. The files never do.
        if files := data.get("files"):
            self.keys["data.files"] = sha256("".join(sorted(files.values())).encode()).hexdigest()[
                :8
            ]
        elif str(keys["data._target_"]).startswith("isotrain.") and not keys.get("data.folds"):
            self.keys["data.files"] = content
        if parent := self.summary.get("parent"):
            self.keys |= {"branch.from": parent["path"], "branch.step": parent["step"]}
        self.replicate = tuple(self.keys.get(key) for key in REPLICATES)
        self.metrics = self._final_metrics()

    def is_experiment(self, key: str) -> bool:
        if key == "trainer.micro_batch_size":  # it decides the noise and the batch statistics
            return bool(self.summary.get("micro_batch_matters"))
        if key.startswith("choices."):
            return key.removeprefix("choices.") in ("model", "data", "optimizer", "scheduler")
        return key.startswith(("branch.", "code.")) or is_experiment(key, self.config)

    def _final_metrics(self) -> dict[str, float | None]:
        """Validation is that of the final weights, which after early stopping are the best."""
        at_final = (row for row in self.rows if row["step"] == self.final_step)
        found = {k: v for row in (*self.rows, self.summary) for k, v in row.items()}
        found |= {k: v for row in at_final for k, v in row.items() if k.startswith("val/")}
        metrics = {k: v for k, v in found.items() if k.startswith(("train/", "val/", "loss_mean"))}
        if self.summary.get("best") is not None:
            metrics[f"best {self.config.checkpoint.monitor}"] = self.summary["best"]
        return metrics

    def evaluations(self) -> dict[tuple[str, str], dict[str, dict[str, float | None]]]:
        """What `isotrain eval` kept: by split and overrides, and then by which weights."""
        found: dict[tuple[str, str], dict[str, Any]] = {}
        for file in sorted(self.folder.path.glob("evaluations/*/metrics.json")):
            record = self.folder.read_json(str(file.relative_to(self.folder.path)))
            changes = " ".join(f"{key}={value}" for key, value in record["changes"].items())
            step = record["step"]
            names = {"final": self.final_step, "best": self.summary.get("best_step")}
            for which in [name for name in names if names[name] == step] + [f"update {step}"]:
                found.setdefault((record["split"], changes), {})[which] = record["metrics"]
        return found

    def curve(self, metric: str, x: str = "step") -> Curve:
        places = self._seconds() if x == "time" else self._counts(x)
        rows = (row for row in self.rows if row.get(metric) is not None and row["step"] in places)
        return {places[row["step"]]: row[metric] for row in rows}

    def _counts(self, name: str) -> dict[int, float]:
        counts = {row["step"]: row.get(name) if row["step"] else 0 for row in self.rows}
        if None in counts.values():
            raise UserError(f"The rows of {self.name} do not count {name}. Use --x step.")
        return counts  # type: ignore[return-value]

    def _seconds(self) -> dict[int, float]:
        """Spent on updates, by the rate that each row gives since the one before it."""
        samples, at, seconds = self._counts("samples"), [0.0], [0.0]
        for row in (row for row in self.rows if row.get("samples_per_second")):
            seconds.append(seconds[-1] + (row["samples"] - at[-1]) / row["samples_per_second"])
            at.append(row["samples"])
        return {step: float(np.interp(count, at, seconds)) for step, count in samples.items()}


def add_evaluations(runs: list[Run]) -> list[str]:
    """Put the kept results among the runs' metrics. Returns what a reader should know of them."""
    kept, notes = [run.evaluations() for run in runs], []
    variants = list(dict.fromkeys(variant for found in kept for variant in found))
    for split, changes in variants:
        if split == "val" and not changes:  # the run has logged that itself
            continue
        # One column holds one choice of weights: that which most runs have, the final if equal.
        own = [found.get((split, changes), {}) for found in kept]
        choices = dict.fromkeys(["final", "best", *itertools.chain(*own)])
        which = max(choices, key=lambda name: sum(name in results for results in own))
        alone = split == "test" and sum(other == split for other, _ in variants) == 1
        suffix = f" [{changes}]" if changes and not alone else ""
        for run, results in zip(runs, own, strict=True):
            run.metrics |= {name + suffix: x for name, x in results.get(which, {}).items()}
        if which != "final" or (changes and alone):
            notes.append(f"The {split} results are of these weights: {which}. {changes}".strip())
        lacking = [
            r.name for r, got in zip(runs, own, strict=True) if r.finished and which not in got
        ]
        if lacking:
            notes.append(f"No {split} results{suffix} are kept for {', '.join(lacking)}.")
    return notes
