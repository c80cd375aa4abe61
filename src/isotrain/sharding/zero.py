"""The ZeRO library as a strategy."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from isotrain.config import Config
from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from isotrain.sharding.base import (
    Needs,
    Sharding,
    group_size_of,
    move_buffers,
    one_backward_pass,
    weight_dtype,
)
from isotrain.zero import Shard, ZeroOptimizer

log = logging.getLogger(__name__)


class Zero(Sharding):
    OPTIONS = ("stage", "chunk_size", "offload", "blocks", "group_size", "overlap")
    optimizer: ZeroOptimizer

    def __init__(
        self,
        model: nn.Module,
        factory: functools.partial,
        groups: list[Any],
        ranks: Ranks,
        **options: Any,
    ) -> None:
        self._stage, self.exact = options["stage"], options.get("exact", False)
        self.serves_during_forward = self._stage == 3
        size = options["group_size"] = group_size_of(options.get("group_size"), ranks.size)
        self.check(Needs(exact=self.exact, replicas=ranks.size // size))
        if inspect.isclass(factory.func):  # so that no state is ever built for the whole model
            inner: Any = factory  # it keeps its own arguments apart from ZeroOptimizer's
            options["params"] = groups
        else:
            inner = factory(groups)
        # The loop uses only ZeroOptimizer's own methods, and has its own trial of the optimizer.
        self.optimizer = ZeroOptimizer(model, inner, device=ranks.device, guarded=False, **options)
        move_buffers(model, ranks.device)
        self.model = self.forward = model
        self.inner, self.shards = self.optimizer.inner, self.optimizer.shards()
        log.info(str(self.optimizer.plan))

    @classmethod
    def arguments(cls, config: Config) -> dict[str, Any]:
        if None in (config.sharding.stage, config.sharding.chunk_size):
            raise UserError("sharding=zero needs a sharding.stage and a sharding.chunk_size.")
        return super().arguments(config) | {
            "param_dtype": weight_dtype(config),
            "exact": config.exact,
        }

    @staticmethod
    def shards_weights(config: Config) -> bool:
        return config.sharding.stage == 3

    @staticmethod
    def refusal(needs: Needs) -> str | None:
        if needs.exact and needs.offload and needs.device == "cuda":
            return "cannot hold exact=true with sharding.offload, which steps with other kernels"
        if needs.exact and needs.replicas > 1:
            return (
                "cannot hold exact=true with sharding.group_size, which sums group by group. "
                "Set sharding.group_size=null"
            )
        return None

    def standing_in(self) -> contextlib.AbstractContextManager:
        return self.optimizer.standing_in()

    @contextlib.contextmanager
    def in_hook(self) -> Iterator[None]:
        self.wait_for_weights()
        try:
            yield
        finally:
            self.rejoin()

    def rejoin(self) -> None:
        if self._stage == 3:  # another rank may still be running, and need this one's shards
            self.optimizer.barrier()

    def wait_for_weights(self) -> None:
        self.optimizer.wait_for_weights()

    def keep_edits(self) -> None:
        self.optimizer.keep_edits()

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager:
        if self.exact:
            return one_backward_pass(lambda: self.optimizer.backward_passes)
        # Later stages reduce every micro-batch, because holding whole gradients is what they save.
        return (
            self.optimizer.no_sync() if self._stage == 1 and not last else contextlib.nullcontext()
        )

    def gradients(self) -> tuple[list[Shard], float]:
        return self.optimizer.gradient_shards(), 1 if self.exact else self.optimizer.plan.world_size

    def clip(self, max_norm: float, loss_scale: float) -> Tensor:
        return self.optimizer.clip_grad_norm_(max_norm, grad_scale=loss_scale)

    def refresh(self) -> None:
        self.optimizer.refresh()
