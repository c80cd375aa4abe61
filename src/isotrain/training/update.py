"""One update. The loop, `verify`'s layouts and the planner all make theirs here."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from isotrain.config import Config
from isotrain.errors import RunFailed
from isotrain.launch.ranks import Ranks
from isotrain.launch.signals import stop_requested
from isotrain.sharding.base import Sharding
from isotrain.training.batches import MicroBatch
from isotrain.training.buffers import Buffers
from isotrain.training.contract import hook
from isotrain.training.ema import EMA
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

    def __post_init__(self) -> None:
        self.passes = Passes(self.sharded, self.ranks, self.config.precision)
        self.scaler = LossScaler.for_precision(self.config.precision)
        self.ema = EMA(self.sharded, self.config.trainer.ema_decay)
        self.buffers = Buffers(self.sharded.model, self.ranks)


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
    begin_update(sharded.model, config.seed, step, ranks.device)

    sums, counts = state.passes.accumulate(micro_batches, scaler.scale)
    norm = sharded.clip(config.trainer.clip_grad_norm or math.inf, scaler.scale)
    meanwhile()
    totals, grad_norm = state.passes.fetch(sums, norm)

    # One reduction adds up the losses and agrees on whether to stop.
    totals = ranks.sum({**totals, "#stop": stop_requested()})
    stop = bool(totals.pop("#stop"))
    metrics = means(totals, counts)
    if not math.isfinite(metrics["loss"]):
        raise RunFailed(f"The loss is {metrics['loss']} at update {step}.")

    lr = float(sharded.optimizer.param_groups[0]["lr"])
    if scaler.accepts(math.isfinite(grad_norm), step):
        step_optimizer(sharded.optimizer, config.seed, step, ranks.device)
        state.ema.update()
    sharded.zero_grad()
    state.schedule.step()
    state.buffers.reconcile()
    return Outcome(metrics, counts, grad_norm, lr, stop)


def begin_update(model: Any, seed: int, step: int, device: torch.device) -> None:
    """Call the model's `on_update`, if it has one, with the same random numbers on every rank."""
    if on_update := hook(model, "on_update"):
        reseed("on_update", seed, step, device=device)
        on_update(step)


def step_optimizer(optimizer: Optimizer, seed: int, step: int, device: torch.device) -> None:
    """An optimizer that adds noise must add the same to every copy of a weight."""
    reseed("optimizer", seed, step, device=device)
    optimizer.step()
