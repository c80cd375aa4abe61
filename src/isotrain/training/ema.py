"""A moving average of the weights. Each rank averages the shards that it owns."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from isotrain.sharding import Sharding


class EMA:
    """With no decay it holds nothing and does nothing."""

    def __init__(self, sharded: Sharding, decay: float | None) -> None:
        self._sharded, self._decay = sharded, decay or 0.0
        trained = {p for group in sharded.inner.param_groups for p in group["params"]}
        self._live = [s for s in sharded.shards if decay is not None and s.values in trained]
        self.shards = [replace(s, values=s.values.detach().clone()) for s in self._live]
        self._enabled = decay is not None  # a rank may own no shard, yet must join the refresh

    @torch.no_grad()
    def update(self) -> None:
        for average, live in zip(self.shards, self._live, strict=True):
            average.values.lerp_(live.values, 1 - self._decay)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Let the model hold the averaged weights for a while."""
        self._swap()
        yield
        self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for average, live in zip(self.shards, self._live, strict=True):
            held = live.values.clone()
            live.values.copy_(average.values)
            average.values.copy_(held)
        if self._enabled:
            self._sharded.refresh()
