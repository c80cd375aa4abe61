"""What a command asks for: the sweep's settings, and the values that each key may take."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep, Override
from omegaconf import OmegaConf

from isotrain.config.compose import explained, own_hydra
from isotrain.config.overrides import MOST_POINTS, quote_paths
from isotrain.config.parsing import parse
from isotrain.config.schema import Count, Natural
from isotrain.errors import UserError

Point = dict[str, str]  # a value for each swept key, both as an override writes them

MOST_PROBES = 24


@dataclass
class Settings:
    """The typed schema of conf/sweep.yaml."""

    overrides: list[str]
    dir: str | None
    metric: str | None
    direction: Literal["auto", "minimize", "maximize"]
    trials: Count | None
    sampler: Literal["tpe", "random"]
    seed: Natural
    parallel: Count
    give_up_after: Count
    retry: bool
    pruner: Literal["none", "halving"] = "none"
    min_steps: Count | None = None
    rank_by: Literal["auto", "best", "last"] = "auto"
    branch: str | None = None
    checkpoint: Natural | Literal["last", "best"] = "last"


@dataclass
class Interval:
    low: float  # both ends are ints for `int(interval(1, 8))`
    high: float
    log: bool

    def __str__(self) -> str:
        text = f"interval({self.low},{self.high})"
        text = f"int({text})" if isinstance(self.low, int) else text
        return f"tag(log,{text})" if self.log else text


@dataclass
class Space:
    fixed: list[str]
    lists: dict[str, list[str]]
    intervals: dict[str, Interval]

    @property
    def keys(self) -> list[str]:
        return [*self.intervals, *self.lists]

    @property
    def size(self) -> float:
        """How many different points there are."""
        spans = self.intervals.values()
        counts = [s.high - s.low + 1 if isinstance(s.low, int) else math.inf for s in spans]
        return math.prod([*counts, *map(len, self.lists.values())])

    def overrides(self, point: Point) -> list[str]:
        return [*self.fixed, *(f"{key}={value}" for key, value in point.items())]

    def written(self, key: str) -> str:
        return str(self.intervals.get(key) or ",".join(self.lists.get(key, ["not swept"])))

    def probes(self) -> list[Point]:
        """A few points that show most mistakes: each listed value, with intervals at the middle."""
        middle = {k: str(type(s.low)((s.low + s.high) / 2)) for k, s in self.intervals.items()}
        first = middle | {key: values[0] for key, values in self.lists.items()}
        others = [first | {k: v} for k, values in self.lists.items() for v in values[1:]]
        if len(others) < MOST_PROBES:
            return [first, *others]
        # All keys move at once, each through an even spread of its values.
        count = min(max(map(len, self.lists.values())), MOST_PROBES)
        return [
            middle | {k: v[n * (len(v) - 1) // (count - 1)] for k, v in self.lists.items()}
            for n in range(count)
        ]


def grid(lists: dict[str, list[str]]) -> Iterator[Point]:
    return (dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values()))


def label(point: Point) -> str:
    return " ".join(f"{key}={value}" for key, value in point.items()) or "no swept key"


def value_of(text: str) -> Any:
    return _parse(f"key={text}").value()


def read(overrides: Sequence[str], conf: Path) -> tuple[Settings, Space]:
    """Merge the command line into conf/sweep.yaml and the file that `sweep=NAME` chooses."""
    chosen = [override for override in overrides if override.startswith("sweep=")]
    with explained([]), own_hydra(conf):
        values: Any = OmegaConf.to_container(hydra.compose("sweep", chosen).sweep)
    typed = []
    for override in overrides:
        if override.lstrip("+").startswith("sweep."):
            parsed = _parse(quote_paths(override))
            values[parsed.key_or_group.removeprefix("sweep.")] = parsed.value()
        elif override not in chosen:
            typed.append(override)
    settings: Settings = parse(values, Settings, "sweep")
    if (settings.pruner == "halving") != bool(settings.min_steps):
        raise UserError("sweep.pruner=halving and sweep.min_steps, its first rung, go together.")
    if settings.branch:
        settings.branch = os.path.abspath(os.path.expanduser(settings.branch))
    elif settings.checkpoint != "last":
        raise UserError("sweep.checkpoint needs sweep.branch, the run to branch from.")
    if not settings.overrides + typed:
        raise UserError("Say what to sweep, such as optimizer.lr=1e-3,3e-3 or sweep=learning_rate.")
    space = _space(settings.overrides + typed, conf)
    if not space.intervals and min(space.size, settings.trials or space.size) > MOST_POINTS:
        raise UserError(
            f"{' x '.join(space.keys)} has {space.size:,} points, and the limit is "
            f"{MOST_POINTS:,}. Take fewer values, or the first few with sweep.trials."
        )
    return settings, space


def _space(overrides: list[str], conf: Path) -> Space:
    space = Space([], {}, {})
    parsed = [_parse(quote_paths(override, sweeping=True)) for override in overrides]
    for override in {o.get_key_element().lstrip("+"): o for o in parsed}.values():
        key, value = override.get_key_element(), override.value()
        if override.key_or_group in ("run_dir", "hydra.sweep.dir", "hydra.run.dir"):
            raise UserError(f"Each trial has a folder of its own. Use sweep.dir in place of {key}.")
        if isinstance(value, IntervalSweep):
            space.intervals[key] = _interval(override.input_line, value)
        elif isinstance(value, Glob):
            options = (conf / override.key_or_group).glob("*.yaml")
            space.lists[key] = value.filter(sorted(option.stem for option in options))
        elif override.is_sweep_override():
            space.lists[key] = list(dict.fromkeys(override.sweep_string_iterator()))
        else:
            space.fixed.append(str(override.input_line))
        if space.lists.get(key) == []:
            raise UserError(f"{override.input_line} has no values.")
    return space


def _interval(override: str | None, sweep: Any) -> Interval:
    if unknown := sweep.tags - {"log"}:
        raise UserError(f"{override}: the only tag is log, not {unknown.pop()}.")
    if not -math.inf < sweep.start < sweep.end < math.inf:
        raise UserError(f"{override}: an interval goes from a lower number to a higher one.")
    if sweep.tags and sweep.start <= 0:
        raise UserError(f"{override}: a log interval must start above 0.")
    return Interval(sweep.start, sweep.end, bool(sweep.tags))


def _parse(override: str) -> Override:
    return OverridesParser.create().parse_override(override)
