"""Runs that differ only in seed or fold are one setting."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from isotrain.commands.compare.run import Run
from isotrain.commands.several import REPLICATES
from isotrain.tracking.table import shown

# These may follow the seed or the fold. They part settings only among runs that share both.
_MAY_FOLLOW = ("data.content", "branch.from")


@dataclass
class Setting:
    runs: list[Run]
    label: str = ""

    @property
    def counted(self) -> list[Run]:
        """An unfinished run would drag the mean, so it counts only where none has finished."""
        return [run for run in self.runs if run.finished] or self.runs

    def key(self, key: str) -> Any:
        return self.runs[0].keys.get(key)

    def values(self, metric: str) -> dict[tuple, float]:
        """By seed and fold."""
        found = {run.replicate: run.metrics.get(metric) for run in self.counted}
        return {replicate: value for replicate, value in found.items() if value is not None}

    def mean_and_std(self, metric: str) -> tuple[float | None, float | None]:
        values = list(self.values(metric).values())
        mean = statistics.fmean(values) if values else None
        return mean, statistics.stdev(values) if len(values) > 1 else None


def differing_keys(runs: list[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.keys)
    return [key for key in keys if len({repr(run.keys.get(key)) for run in runs}) > 1]


def add_code(runs: list[Run]) -> None:
    """Make a key of each of the user's modules that the runs have in several versions."""
    digests = [run.summary.get("code", {}) for run in runs]
    for module in dict.fromkeys(module for code in digests for module in code):
        if len({code[module] for code in digests if module in code}) > 1:
            for run, code in zip(runs, digests, strict=True):
                run.keys[f"code.{module}"] = code.get(module, "")[:8] or None


def group(runs: list[Run]) -> tuple[list[Setting], list[str]]:
    """The settings in the order of their first runs, and the keys that tell them apart."""
    differing = [key for key in differing_keys(runs) if key not in REPLICATES]
    experiment = [key for key in differing if any(run.is_experiment(key) for run in runs)]
    paths = [key for key in differing if key.startswith("data.") and key not in experiment]
    # A move of the same files is no other data.
    keys = paths if {"data.content", "data.files"} & set(differing) else []
    keys += [key for key in experiment if key not in _MAY_FOLLOW]
    sizes = _split(runs, lambda run: run.summary.get("parameters"))
    groups = [part for same_size in sizes for part in _split_by(same_size, keys)]
    # Two runs of one seed are no two draws, so whatever differs between them parts them.
    for key in [*(key for key in _MAY_FOLLOW if key in differing), *differing]:
        if not all(_follows(part, [key], list(REPLICATES)) for part in groups):
            keys.append(key)
            groups = [half for part in groups for half in _split_by(part, [key])]
    groups = [same for part in groups for same in _without_repeats(part)]
    settings = [Setting(part) for part in sorted(groups, key=lambda part: runs.index(part[0]))]
    return settings, keys


def label(settings: list[Setting], keys: list[str]) -> list[str]:
    """Label the settings, by as few keys as say what was varied. Returns those keys."""
    firsts, chosen = [setting.runs[0] for setting in settings], list[str]()
    derived = {key for run in firsts for key in (*run.config.interpolations, *run.config.asked)}
    derived |= {"data.files", *_MAY_FOLLOW}
    choices = [key for key in keys if key.startswith("choices.")]
    for key in sorted(keys, key=lambda key: (key not in choices, key in derived)):
        option = f"choices.{key.partition('.')[0]}"
        implied = option in chosen and _follows(firsts, [key], [option])
        needless = key in derived and _follows(firsts, [key], chosen)
        if not (implied or needless or _follows(firsts, [key], [])):
            chosen.append(key)
    short = [key.rpartition(".")[2] for key in chosen]
    if len(set(short)) < len(short) or any(key.startswith(("code.", "branch.")) for key in chosen):
        short = list(map(heading, chosen))
    labels = [
        ", ".join(
            f"{word}={shown(setting.key(key), 'null')}"
            for word, key in zip(short, chosen, strict=True)
        )
        for setting in settings
    ]
    for setting, text in zip(settings, labels, strict=True):
        unique = labels.count(text) == 1 and (text or len(setting.runs) > 1)
        setting.label = (text or "all runs") if unique else f"{setting.runs[0].name} {text}".strip()
    return chosen


def heading(key: str) -> str:
    """As an override writes it."""
    return key.removeprefix("choices.")


def _follows(runs: list[Run], keys: list[str], causes: list[str]) -> bool:
    """Whether runs that agree in `causes` agree in `keys` too."""
    return len(_split_by(runs, causes)) == len(_split_by(runs, causes + keys))


def _without_repeats(runs: list[Run]) -> list[list[Run]]:
    return _split(runs, lambda run: [r for r in runs if r.replicate == run.replicate].index(run))


def _split_by(runs: list[Run], keys: list[str]) -> list[list[Run]]:
    return _split(runs, lambda run: repr([run.keys.get(key) for key in keys]))


def _split(runs: Iterable[Run], by: Callable[[Run], Any]) -> list[list[Run]]:
    groups: dict[Any, list[Run]] = {}
    for run in runs:
        groups.setdefault(by(run), []).append(run)
    return list(groups.values())
