"""trainer.phases: several optimizer steps in one update, each on its own parameters."""

import contextlib
import math
import statistics
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from isotrain.config import Config
from isotrain.training.passes import Passes

Turn = tuple[Any, ...]  # a phase's name and which of its repeats; empty without phases


class Outcome(NamedTuple):
    """What an update found. It is the same on every rank."""

    metrics: dict[str, float]  # each of the model's sums over its count; `loss` is the objective
    counts: dict[str, float]
    grad_norm: float  # before clipping
    lr: float
    stop: bool = False  # a signal has reached some rank
    objective: Mapping[str, str] = {}  # how each term enters it
    norms: Mapping[str, float] = {}  # of each parameter and its gradient, every trainer.watch_every
    stepped: bool = False  # false if the loop skipped the step, or fp16 overflowed


def turns(config: Config) -> list[Turn]:
    phases = config.trainer.phases
    return [(phase.name, number) for phase in phases for number in range(phase.repeat)] or [()]


@contextlib.contextmanager
def training(passes: Passes, config: Config, turn: Turn) -> Iterator[None]:
    """Makes this turn's phase the one that steps. The others' parameters get no gradient."""
    inner: Any = passes.sharded.inner
    if not turn:
        yield
        return
    phase = next(phase for phase in config.trainer.phases if phase.name == turn[0])
    named = dict(passes.model.named_parameters(remove_duplicate=False))
    own = {id(p) for name, p in named.items() if phase.matches(name)}
    resting = [p for p in passes.model.parameters() if p.requires_grad and id(p) not in own]
    passes.phase = inner.active = phase.name
    for parameter in resting:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        passes.phase = inner.active = None
        for parameter in resting:
            parameter.requires_grad_(True)


def combined(outcomes: dict[Turn, Outcome]) -> Outcome:
    """Each phase reports under its own name, with the mean over its repeats."""
    if () in outcomes:
        return outcomes[()]
    series: dict[str, list[float]] = {}
    counts: dict[str, float] = {}
    norms: dict[str, float] = {}
    objective: dict[str, str] = {}
    for (phase, _), one in outcomes.items():
        for name, value in (one.metrics | {"grad_norm": one.grad_norm, "lr": one.lr}).items():
            series.setdefault(f"{phase}/{name}", []).append(value)
        counts |= one.counts | {f"{phase}/{name}": n for name, n in one.counts.items()}
        norms |= one.norms
        objective |= {f"{phase}/{name}": text for name, text in one.objective.items()}
    metrics = {name: statistics.fmean(values) for name, values in series.items()}
    phases = list(dict.fromkeys(phase for phase, _ in outcomes))
    return Outcome(
        metrics | {"loss": sum(metrics[f"{phase}/loss"] for phase in phases)},
        counts,
        math.hypot(*(metrics[f"{phase}/grad_norm"] for phase in phases)),
        next(iter(outcomes.values())).lr,
        any(one.stop for one in outcomes.values()),
        objective,
        norms,
        any(one.stepped for one in outcomes.values()),
    )
