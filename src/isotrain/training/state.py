"""All that updates read and change on one rank, and what a checkpoint holds of it."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from isotrain import checkpoint
from isotrain.config import Config
from isotrain.launch.ranks import Ranks
from isotrain.optim.checks import is_schedule_free
from isotrain.sharding.base import Sharding
from isotrain.training.buffers import Buffers, on_copies
from isotrain.training.contract import hook
from isotrain.training.ema import EMA, ScheduleFreeAverage
from isotrain.training.evaluation import Evaluation, Shares, evaluate
from isotrain.training.exact import one_thread
from isotrain.training.frozen import Frozen
from isotrain.training.gradient import Accumulator
from isotrain.training.passes import Passes
from isotrain.training.precision import LossScaler
from isotrain.training.seeds import reseed
from isotrain.training.shards import WeightsCopy


@dataclass
class TrainState:
    config: Config
    ranks: Ranks
    sharded: Sharding
    schedule: Any  # anything with `step()`

    def __post_init__(self) -> None:
        model, decay = self.sharded.model, self.config.trainer.ema_decay
        has_phases = bool(self.config.trainer.phases)
        self.passes = Passes(self.sharded, self.ranks, self.config.precision, has_phases)
        self.accumulator = Accumulator(self.passes, self.config)
        self.scaler = LossScaler.for_precision(self.config.precision)
        self.buffers = Buffers(model, self.ranks, self.config.exact)
        self.frozen = Frozen(model)
        self.loop_state: dict[str, Any] = {}  # `Trainer.state`
        self.ema = EMA(self.sharded, decay, self.config.trainer.ema_warmup)
        if is_schedule_free(optimizer := cast(Any, self.sharded.inner)):
            optimizer.train()
            self.ema = ScheduleFreeAverage(self.sharded) if decay is None else self.ema

    def call_hook(self, name: str, step: int, *arguments: Any) -> None:
        """Call the model's hook, if it has it, with the same random numbers on every rank."""
        if method := hook(self.sharded.model, name):
            reseed(name, self.config.seed, step, device=self.ranks.device)
            with self.sharded.in_hook():
                method(step, *arguments)
            self.frozen.check(step)

    def recall(self, step: int) -> None:
        """After a restore: run `on_update` again for the attributes that it sets.

        What it writes to weights and buffers is dropped, since the checkpoint holds that already.
        """
        if not (step and hook(self.sharded.model, "on_update")):
            return
        weights = WeightsCopy(self.sharded)
        with on_copies(self.sharded.model):
            self.call_hook("on_update", step)
        weights.restore()

    def averaged(self) -> AbstractContextManager:
        """Let the model hold the weights that would be exported."""
        self._settle()
        return self.ema.applied()

    def evaluate(self, step: int, sets: Mapping[str, Shares], data: Any = None) -> Evaluation:
        with self.averaged():
            return evaluate(self.passes, self.config, step, sets, data, buffers=self.buffers)

    def to_save(self) -> checkpoint.State:
        self._settle()
        return self.sharded.state(self.ema.shards)

    def _settle(self) -> None:
        self.sharded.wait_for_weights()
        with one_thread(self.config):
            self.ema.prepare()

    def restore(self, folder: Path, skip_options: Collection[str] = ()) -> None:
        """Load the tensors of a checkpoint that was saved on any layout."""
        # A branch may switch the average on.
        stored = self.config.trainer.ema_decay is not None and checkpoint.has_average(folder)
        tensors = self.sharded.state(self.ema.shards if stored else [])
        checkpoint.load(folder, tensors, self.ranks.group, skip_options)
        self.sharded.refresh()
        if not stored:
            self.ema.restart()
