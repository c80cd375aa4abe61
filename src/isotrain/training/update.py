"""One update. The loop, `verify`'s layouts and the planner all make theirs here."""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch.optim import Optimizer

from isotrain import checkpoint
from isotrain.config import Config
from isotrain.launch.ranks import Ranks
from isotrain.launch.signals import stop_requested
from isotrain.sharding.base import Sharding
from isotrain.training import phases
from isotrain.training.batches import MicroBatch
from isotrain.training.buffers import Buffers
from isotrain.training.contract import hook
from isotrain.training.diagnosis import NotFinite, explain
from isotrain.training.ema import EMA, ScheduleFreeAverage, is_schedule_free
from isotrain.training.evaluation import Evaluation, Shares, evaluate
from isotrain.training.exact import one_thread
from isotrain.training.frozen import Frozen
from isotrain.training.passes import Passes, means
from isotrain.training.phases import Outcome
from isotrain.training.precision import LossScaler
from isotrain.training.seeds import reseed
from isotrain.training.watch import gradient_norms, weight_norms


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
        has_phases = bool(self.config.trainer.phases)
        self.passes = Passes(self.sharded, self.ranks, self.config.precision, has_phases)
        self.scaler = LossScaler.for_precision(self.config.precision)
        self.buffers = Buffers(model, self.ranks, self.config.exact)
        self.frozen = Frozen(model, self.lenient)
        self.ema = EMA(self.sharded, decay, self.config.trainer.ema_warmup)
        if is_schedule_free(optimizer := cast(Any, self.sharded.inner)):
            optimizer.train()
            self.ema = ScheduleFreeAverage(self.sharded) if decay is None else self.ema

    def evaluate(self, step: int, sets: Mapping[str, Shares], data: Any = None) -> Evaluation:
        """With the weights that would be exported."""
        self.sharded.wait_for_weights()
        self.buffers.reconcile(everything=True)
        with one_thread(self.config):
            self.ema.prepare()
        with self.ema.applied(), self.buffers.watching(training=False):
            return evaluate(self.passes, self.config, step, sets, data)

    def to_save(self) -> checkpoint.State:
        self.sharded.wait_for_weights()
        self.buffers.reconcile(everything=True)
        with one_thread(self.config):
            self.ema.prepare()
        return self.sharded.state(self.ema.shards)

    def restore(self, folder: Path, skip_options: Collection[str] = ()) -> None:
        """Load the tensors of a checkpoint that was saved on any layout."""
        # A branch may switch the average on.
        stored = self.config.trainer.ema_decay is not None and checkpoint.has_average(folder)
        tensors = self.sharded.state(self.ema.shards if stored else [])
        checkpoint.load(folder, tensors, self.ranks.group, skip_options)
        self.sharded.refresh()
        if not stored:
            self.ema.restart()


def update(
    state: TrainState,
    step: int,
    micro_batches: list[MicroBatch],
    meanwhile: Callable[[], object] = lambda: None,
) -> Outcome:
    """Make one update from this rank's micro-batches. `meanwhile` runs while the device works."""
    config, passes, sharded = state.config, state.passes, state.sharded
    call_hook(state, "on_update", step)
    micro_batches = [passes.prepare(micro) for micro in micro_batches]

    outcomes, turns = {}, phases.turns(config)
    rows: dict[str, torch.Tensor] = {}
    has_after_update = hook(sharded.model, "after_update") is not None
    for turn in turns:
        with phases.training(passes, config, turn) as optimizer:
            lr = float(optimizer.param_groups[0]["lr"])
            overlapped = meanwhile if turn == turns[-1] else lambda: None
            outcomes[turn] = _step(state, step, turn, lr, micro_batches, overlapped)
        rows |= passes.joined(passes.rows) if has_after_update else {}
    outcome = phases.combined(outcomes)

    if has_after_update:
        with torch.no_grad():
            rows = {name: values.to(state.ranks.device) for name, values in rows.items()}
            call_hook(state, "after_update", step, rows)
    if has_after_update or not outcome.stepped:  # a step keeps what was written before it
        sharded.keep_edits()
    if outcome.stepped:
        with one_thread(config):
            state.ema.update(step)
    state.schedule.step()
    if _is_watched(config, step):
        outcome.norms.update(_named("weight_norm", weight_norms(passes)))
    return outcome


def _step(
    state: TrainState,
    step: int,
    turn: phases.Turn,
    lr: float,
    micro_batches: list[MicroBatch],
    meanwhile: Callable[[], object],
) -> Outcome:
    """The passes, clipping and the optimizer's step. Without phases, an update has one."""
    config, passes, sharded, scaler = state.config, state.passes, state.sharded, state.scaler
    micro_batches = [micro.for_turn(*turn) for micro in micro_batches]
    with state.buffers.watching(), _anomaly_detection(config):
        sums, counts = passes.accumulate(micro_batches, scaler.scale)
    state.frozen.check(step)
    norms = gradient_norms(passes, scaler.scale) if _is_watched(config, step) else {}
    norm = sharded.clip(config.trainer.clip_grad_norm or math.inf, scaler.scale)
    meanwhile()
    totals, grad_norm = passes.fetch(sums, norm)

    # One reduction adds up the losses and agrees on whether to stop.
    totals = passes.add_up({**totals, "#stop": stop_requested()})
    stop = bool(totals.pop("#stop"))
    metrics = means(totals, counts, passes.has_phases)
    terms = [name for name in totals if name.startswith("loss")]
    loss = sum(totals[name] for name in terms)
    if not (math.isfinite(loss) and (math.isfinite(grad_norm) or scaler.can_recover)):
        in_loss = not math.isfinite(loss)
        what = f"The loss is {loss}" if in_loss else "The gradient is not finite"
        when = f"at update {step}" + (f", in the phase '{turn[0]}'" if turn else "")
        raise NotFinite(f"{what} {when}. {explain(passes, micro_batches, scaler.scale, in_loss)}")

    if stepped := scaler.accepts(math.isfinite(grad_norm), step):
        with one_thread(config):
            step_optimizer(sharded.optimizer, config.seed, step, state.ranks.device, turn)
    sharded.zero_grad()
    norms = _named("grad_norm", norms)
    return Outcome(metrics, counts, grad_norm, lr, stop, terms, norms, stepped)


def _is_watched(config: Config, step: int) -> bool:
    return bool(config.trainer.watch_every and step % config.trainer.watch_every == 0)


def _named(prefix: str, values: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}


def _anomaly_detection(config: Config) -> contextlib.AbstractContextManager:
    if not config.trainer.detect_anomaly:
        return contextlib.nullcontext()
    # fp16 finds its loss scale by overflowing.
    return torch.autograd.set_detect_anomaly(True, check_nan=config.precision != "fp16")


def call_hook(state: TrainState, name: str, step: int, *arguments: Any) -> None:
    """Call the model's hook, if it has it, with the same random numbers on every rank."""
    if method := hook(state.sharded.model, name):
        reseed(name, state.config.seed, step, device=state.ranks.device)
        with state.sharded.in_hook():
            method(step, *arguments)
        state.frozen.check(step)


def step_optimizer(
    optimizer: Optimizer, seed: int, step: int, device: torch.device, turn: phases.Turn = ()
) -> None:
    """An optimizer that adds noise must add the same to every copy of a weight."""
    reseed("optimizer", seed, step, *turn, device=device)
    optimizer.step()
