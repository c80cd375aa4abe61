"""Schedules are written in updates; this is the one place that scales them by `num_processes`.

Accelerate ticks a prepared scheduler once per process per update. Multiplying the schedule's
lengths to match would bend its warm-up and break any scheduler that has no length, so the ticks
are counted, and the real scheduler steps once per update's worth.
"""

import warnings

from accelerate import Accelerator
from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from isotrain.errors import UserError


class _Ticks:
    """What Accelerate takes for the scheduler."""

    _step_count = 0  # Accelerate adds to this while it accumulates

    def __init__(self, scheduler: LRScheduler, per_update: int) -> None:
        self.scheduler, self.per_update, self.count = scheduler, per_update, 0

    def step(self) -> None:
        self.count += 1
        if self.count == self.per_update:
            # torch warns if the optimizer has not stepped yet, as in a replay or after an overflow.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self.scheduler.step()
        elif self.count % self.per_update == 0:
            self.scheduler.step()


class Schedule:
    """A scheduler that advances once per update on any number of processes."""

    def __init__(self, accelerator: Accelerator, scheduler: LRScheduler) -> None:
        self.scheduler = scheduler
        split = accelerator.split_batches
        self._ticks = _Ticks(scheduler, 1 if split else accelerator.num_processes)
        # Told of no optimizer, Accelerate also ticks after an update skipped for overflow.
        self._prepared = AcceleratedScheduler(self._ticks, optimizers=[], split_batches=split)

    @property
    def updates(self) -> int:
        return self._ticks.count // self._ticks.per_update

    def step(self) -> None:
        """Call after the optimizer. Does nothing while Accelerate is accumulating."""
        self._prepared.step()

    def replay(self, updates: int) -> None:
        """Advance to where the schedule stands after `updates` updates, to resume there."""
        if updates < self.updates:
            raise ValueError(f"Cannot go back from update {self.updates} to {updates}.")
        for _ in range((updates - self.updates) * self._ticks.per_update):
            self._ticks.step()


def prepare_schedule(accelerator: Accelerator, scheduler: LRScheduler) -> Schedule:
    """Use in place of `accelerator.prepare(scheduler)`, with the scheduler's lengths in updates."""
    parts = getattr(scheduler, "schedulers", [scheduler])
    if any(isinstance(part, ReduceLROnPlateau) for part in parts):
        raise UserError(
            "A resume could not replay ReduceLROnPlateau. scheduler=plateau has its rule."
        )
    if isinstance(scheduler, AcceleratedScheduler):
        raise UserError("prepare_schedule takes the scheduler itself: leave it out of prepare().")
    return Schedule(accelerator, scheduler)
