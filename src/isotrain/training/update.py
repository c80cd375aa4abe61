"""One update. The loop, `verify`'s layouts and the planner all make theirs here."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch.optim import Optimizer

from isotrain import checkpoint
from isotrain.config import Config
from isotrain.errors import RunFailed
from isotrain.launch.ranks import Ranks
from isotrain.launch.signals import stop_requested
from isotrain.sharding.base import Sharding
from isotrain.training.batches import MicroBatch
from isotrain.training.buffers import Buffers
from isotrain.training.contract import hook
from isotrain.training.ema import EMA, ScheduleFreeAverage, is_schedule_free
from isotrain.training.exact import one_thread
from isotrain.training.frozen import Frozen
from isotrain.training.passes import Passes, means
from isotrain.training.precision import LossScaler
from isotrain.training.seeds import reseed


@dataclass
class TrainState:
    """All that an update reads and changes on one rank."""

    config: Config
    ranks: Ranks
    sharded: Sharding
    schedule: Any  # anything with `step()`
    lenient: bool = False  # go on with what an earlier release allowed, and say so

    def __post_init__(self) -> None:
        model, decay = self.sharded.model, self.config.trainer.ema_decay
        self.passes = Passes(self.sharded, self.ranks, self.config.precision)
        self.scaler = LossScaler.for_precision(self.config.precision)
        self.buffers = Buffers(model, self.ranks, self.config.exact)
        self.frozen = Frozen(model, self.lenient)
        self.ema = EMA(self.sharded, decay)
        if is_schedule_free(optimizer := cast(Any, self.sharded.inner)):
            optimizer.train()
            self.ema = ScheduleFreeAverage(self.sharded) if decay is None else self.ema

    def evaluate(self, shares: Iterable[list[MicroBatch]]) -> dict[str, float]:
        """The metrics of the weights that would be exported."""
        self.buffers.reconcile(everything=True)
        with one_thread(self.config):
            self.ema.prepare()
        with self.ema.applied(), self.buffers.watching(training=False):
            return self.passes.evaluate(shares)

    def to_save(self) -> checkpoint.State:
        self.buffers.reconcile(everything=True)
        with one_thread(self.config):
            self.ema.prepare()
        return self.sharded.state(self.ema.shards)

    def restore(self, folder: Path) -> None:
        """Load the tensors of a checkpoint that was saved on any layout."""
        averages = self.ema.shards if self.config.trainer.ema_decay is not None else []
        checkpoint.load(folder, self.sharded.state(averages), group=self.ranks.group)
        self.sharded.refresh()


class Outcome(NamedTuple):
    """What an update found. It is the same on every rank."""

    metrics: dict[str, float]  # each of the model's sums over its count; `loss` is the objective
    counts: dict[str, float]
    grad_norm: float  # before clipping
    lr: float
    stop: bool  # a signal has reached some rank


def update(
    state: TrainState,
    step: int,
    micro_batches: list[MicroBatch],
    meanwhile: Callable[[], object] = lambda: None,
) -> Outcome:
    """Make one update from this rank's micro-batches. `meanwhile` runs while the device works."""
    config, ranks, sharded, scaler = state.config, state.ranks, state.sharded, state.scaler
    call_hook(state, "on_update", step)

    with state.buffers.watching():
        sums, counts = state.passes.accumulate(micro_batches, scaler.scale)
    state.frozen.check(step)
    norm = sharded.clip(config.trainer.clip_grad_norm or math.inf, scaler.scale)
    meanwhile()
    totals, grad_norm = state.passes.fetch(sums, norm)

    # One reduction adds up the losses and agrees on whether to stop.
    totals = state.passes.add_up({**totals, "#stop": stop_requested()})
    stop = bool(totals.pop("#stop"))
    metrics = means(totals, counts)
    if not math.isfinite(metrics["loss"]):
        raise RunFailed(f"The loss is {metrics['loss']} at update {step}.")

    lr = float(sharded.optimizer.param_groups[0]["lr"])
    if stepped := scaler.accepts(math.isfinite(grad_norm), step):
        with one_thread(config):
            step_optimizer(sharded.optimizer, config.seed, step, ranks.device)
    sharded.zero_grad()
    if has_after_update := hook(sharded.model, "after_update") is not None:
        joined = state.passes.joined(state.passes.rows)
        with torch.no_grad():
            call_hook(
                state, "after_update", step, {n: t.to(ranks.device) for n, t in joined.items()}
            )
    if has_after_update or not stepped:  # a step keeps what was written before it
        sharded.keep_edits()
    if stepped:
        with one_thread(config):
            state.ema.update()
    state.schedule.step()
    return Outcome(metrics, counts, grad_norm, lr, stop)


def call_hook(state: TrainState, name: str, step: int, *arguments: Any) -> None:
    """Call the model's hook, if it has it, with the same random numbers on every rank."""
    if method := hook(state.sharded.model, name):
        reseed(name, state.config.seed, step, device=state.ranks.device)
        with state.sharded.in_hook():
            method(step, *arguments)
        state.frozen.check(step)


def begin_update(model: Any, seed: int, step: int, device: torch.device) -> None:
    """Call the model's `on_update`, if it has one, with the same random numbers on every rank."""
    if on_update := hook(model, "on_update"):
        reseed("on_update", seed, step, device=device)
        on_update(step)


def step_optimizer(optimizer: Optimizer, seed: int, step: int, device: torch.device) -> None:
    """An optimizer that adds noise must add the same to every copy of a weight."""
    reseed("optimizer", seed, step, device=device)
    optimizer.step()
