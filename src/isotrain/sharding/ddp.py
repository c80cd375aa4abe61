"""Every rank holds everything, and Accelerate wraps the model in torch's DDP."""

import contextlib
import functools
import warnings
from typing import Any

from torch import Tensor, nn

from isotrain.launch.ranks import Ranks
from isotrain.sharding.base import Needs, Sharding, norm_of, rescale
from isotrain.zero import Shard


class Ddp(Sharding):
    def __init__(
        self, model: nn.Module, factory: functools.partial, groups: list[Any], ranks: Ranks
    ) -> None:
        self.model, self._ranks = model.to(ranks.device), ranks
        # Accelerate can pass this option only by its older name.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        self.forward = ranks.accelerator.prepare_model(model, device_placement=False)
        self.optimizer = self.inner = factory(groups)
        self.shards = [
            Shard(name, tuple(p.shape), 0, p, replicated=True)
            for name, p in model.named_parameters()
        ]

    @staticmethod
    def refusal(needs: Needs) -> str | None:
        if needs.precision == "bf16_weights":
            return "has no precision=bf16_weights, which needs sharding=zero or fsdp"
        return None

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext() if last else self._ranks.accelerator.no_sync(self.forward)

    def clip(self, max_norm: float, loss_scale: float) -> Tensor:
        gradients = [s.values.grad for s in self.shards if s.values.grad is not None]
        return rescale(gradients, norm_of(gradients, self._ranks.device), max_norm, loss_scale)

    def refresh(self) -> None:
        """The shards are the parameters."""
