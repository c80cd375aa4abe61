"""The ZeRO library as a strategy."""

import contextlib
import functools
import inspect
import logging
from typing import Any

from torch import Tensor, nn

from isotrain.launch.ranks import Ranks
from isotrain.sharding.base import Sharding, move_buffers
from isotrain.zero import ZeroOptimizer

log = logging.getLogger(__name__)


class Zero(Sharding):
    optimizer: ZeroOptimizer

    def __init__(
        self,
        model: nn.Module,
        factory: functools.partial,
        groups: list[Any],
        ranks: Ranks,
        **options: Any,
    ) -> None:
        self._stage = options["stage"]
        if inspect.isclass(factory.func):  # so that no state is ever built for the whole model
            inner: Any = factory.func
            options |= {"params": groups, **factory.keywords}
        else:
            inner = factory(groups)
        self.optimizer = ZeroOptimizer(model, inner, device=ranks.device, **options)
        move_buffers(model, ranks.device)
        self.model = self.forward = model
        self.inner, self.shards = self.optimizer.inner, self.optimizer.shards()
        log.info(str(self.optimizer.plan))

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager:
        # Later stages reduce every micro-batch, because holding whole gradients is what they save.
        return (
            self.optimizer.no_sync() if self._stage == 1 and not last else contextlib.nullcontext()
        )

    def clip(self, max_norm: float, loss_scale: float) -> Tensor:
        return self.optimizer.clip_grad_norm_(max_norm, grad_scale=loss_scale)

    def refresh(self) -> None:
        self.optimizer.refresh()
