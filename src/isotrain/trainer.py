"""The training loop, and the Trainer on which you can write your own: see docs/loops.md."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from omegaconf import OmegaConf
from torch import nn
from torch.optim import Optimizer

from isotrain import build
from isotrain.config import secrets
from isotrain.errors import UserError
from isotrain.launch import watchdog
from isotrain.launch.ranks import Ranks
from isotrain.lifecycle import Lifecycle
from isotrain.runs.job import Job
from isotrain.training.batches import MicroBatch
from isotrain.training.seeds import reseed
from isotrain.training.shards import FlatShard, editable
from isotrain.training.update import Update

Batch = list[MicroBatch]  # this rank's part of a global batch


def train(trainer: "Trainer") -> None:
    """The built-in loop. Every rank runs it, and it never asks how the model is sharded."""
    for _step, batch in trainer.batches():
        metrics = trainer.update(batch)
        trainer.report(metrics)


def run(job: Job, ranks: Ranks) -> int:
    """Run the job's loop on this rank. Returns the signal that stopped it early, or 0."""
    loop = build.loop(job.config)
    with Lifecycle(job, ranks) as lifecycle:
        loop(trainer := Trainer(lifecycle))
        trainer.close()
    return lifecycle.signal


class Trainer:
    """What a loop gets. Every rank must make the same calls in the same order.

    That is easy, since all ranks get the same numbers from it, and draw the same random ones.
    """

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle, self._sharded = lifecycle, lifecycle.state.sharded
        config = lifecycle.state.config
        project = OmegaConf.create(secrets.revealed(config.project, "project"))
        self.config: Any = dataclasses.replace(config, project=project)
        self.model: nn.Module = self._sharded.model
        self.optimizer: Optimizer = self._sharded.optimizer
        self.state: dict[str, Any] = lifecycle.state.loop_state  # saved with each checkpoint
        self._update: Update | None = None
        self._began, self._calls = False, 0
        reseed("loop", self.config.seed, device=lifecycle.ranks.device)

    def batches(self) -> Iterator[tuple[int, Batch]]:
        """Each update's number and batch, from where the run stands until it ends or stops."""
        if self._began:
            raise UserError("trainer.batches() spans the whole run, with all epochs. Call it once.")
        self._began = True
        for update, batch in self._lifecycle.updates():
            self._update, self._calls = update, 0
            self._reseed()
            yield update.number, batch
            if self._update is not None:
                raise UserError(
                    f"The loop left update {update.number} without trainer.report(metrics). "
                    "Call it once for each batch, also for one that you skip."
                )

    def update(self, batch: Batch) -> dict[str, float]:
        """`backward` and then `step`, for each of trainer.phases. Returns the metrics."""
        with self._during("update") as update:
            return update.run(batch)

    def backward(self, batch: Batch) -> dict[str, float]:
        """Add the gradient of the whole global batch. Returns its `loss` and other metrics.

        Called again, it draws the same noise, reuses the rollouts and moves no running statistics.
        If fp16 overflows, the gradient is zero, and this update's step and edits are void.
        """
        with self._during("backward") as update:
            return update.backward(batch)

    def grad_norm(self) -> float:
        """The global norm of the gradient, before clipping."""
        with self._during("grad_norm") as update:
            return update.grad_norm()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clip, step, and clear the gradients. Returns what the `closure` first returned.

        A closure starts with no gradient, calls `backward`, and returns the metrics or the loss.
        """
        with self._during("step") as update:
            return update.step(closure)

    def zero_grad(self) -> None:
        if self._update is not None:
            self._update.zero_grad()

    @contextlib.contextmanager
    def shards(self) -> Iterator[list[FlatShard]]:
        """This rank's part of each trained parameter and its gradient, to read or edit in place."""
        self._lifecycle.changed = True
        with self._update.shards() if self._update else editable(self._sharded, None) as shards:
            yield shards
        self._reseed()

    def report(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        """End the update: move the schedule and the EMA, and log, evaluate and save when due.

        Returns the metrics as they are logged, with those of an evaluation. A checkpoint holds
        `state` as it is when the loop asks for the next batch.
        """
        with self._during("report") as update:
            if update.has_gradient:
                raise UserError(
                    "The update ends with a gradient, which no checkpoint would hold. Call "
                    "trainer.step() or trainer.zero_grad() before trainer.report(metrics)."
                )
            self._update = None
            return self._lifecycle.report(update, _numbers(metrics))

    def close(self) -> None:
        """Called for you after the loop. A loop that ends early ends the run."""
        if not self._began:
            raise UserError(
                f"loop={self.config.loop} returned without going over trainer.batches()."
            )
        if self._update is not None:
            self.zero_grad()
            self.report(self._update.outcome.metrics)
        self._lifecycle.end()

    @contextlib.contextmanager
    def _during(self, method: str) -> Iterator[Update]:
        if self._update is None:
            raise UserError(
                f"trainer.{method} belongs inside `for step, batch in trainer.batches()`, before "
                "the update's one trainer.report(metrics)."
            )
        with contextlib.nullcontext() if method == "report" else watchdog.watched():
            yield self._update
        self._reseed()

    def _reseed(self) -> None:
        """The passes leave other random numbers on each rank, and the loop must draw the same."""
        self._calls, lifecycle = self._calls + 1, self._lifecycle
        reseed("loop", self.config.seed, lifecycle.step, self._calls, device=lifecycle.ranks.device)


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise UserError(f"trainer.report takes a dict of numbers, not {metrics!r:.200}.") from None
