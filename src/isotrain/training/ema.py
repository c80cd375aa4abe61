"""The weights that are evaluated and exported in place of the trained ones, shard by shard."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from isotrain.sharding import Sharding
from isotrain.training.shards import trained


class EMA:
    """A moving average. With no decay it holds nothing and does nothing."""

    def __init__(self, sharded: Sharding, decay: float | None, warmup: bool = False) -> None:
        self._sharded, self._decay, self._warmup = sharded, decay or 0.0, warmup
        self._live = [] if decay is None else trained(sharded)
        self.shards = [replace(s, values=s.values.detach().clone()) for s in self._live]
        self._enabled = decay is not None  # a rank may own no shard, yet must join the refresh

    @torch.no_grad()
    def update(self, step: int = 1) -> None:
        # TensorFlow's warm-up, with which the average spans about a tenth of the run so far.
        decay = min(self._decay, (1 + step) / (10 + step)) if self._warmup else self._decay
        for average, live in zip(self.shards, self._live, strict=True):
            average.values.lerp_(live.values, 1 - decay)

    @torch.no_grad()
    def restart(self) -> None:
        for average, live in zip(self.shards, self._live, strict=True):
            average.values.copy_(live.values)

    def prepare(self) -> None:
        """Bring `shards` up to date, before they are applied or saved."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Let the model hold the averaged weights for a while."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for average, live in zip(self.shards, self._live, strict=True):
            held = live.values.clone()
            live.values.copy_(average.values)
            average.values.copy_(held)
        if self._enabled:
            self._sharded.refresh()


class ScheduleFreeAverage(EMA):
    """The weights to which a schedule-free optimizer's `eval()` moves the model."""

    def __init__(self, sharded: Sharding) -> None:
        super().__init__(sharded, decay=1.0)

    def update(self, step: int = 1) -> None:
        """The optimizer keeps this average itself."""

    @torch.no_grad()
    def prepare(self) -> None:
        # The way back rounds, so the trained weights are put back from a copy. Otherwise the
        # moments of evaluating and saving would change the run.
        optimizer: Any = self._sharded.inner
        before = [live.values.clone() for live in self._live]
        optimizer.eval()
        for average, live in zip(self.shards, self._live, strict=True):
            average.values.copy_(live.values)
        optimizer.train()
        for live, values in zip(self._live, before, strict=True):
            live.values.copy_(values)
