"""Every rank holds everything, and Accelerate wraps the model in torch's DDP."""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from isotrain.config import Config
from isotrain.launch.ranks import Ranks
from isotrain.sharding.base import Needs, Sharding, norm_of, one_backward_pass, rescale
from isotrain.zero import Shard, norm
from isotrain.zero.replicated import ReplicatedGradients


class Ddp(Sharding):
    """With `exact`, gradients are summed as in ZeRO, since an all-reduce has its own order."""

    replicated = True

    def __init__(
        self,
        model: nn.Module,
        factory: functools.partial,
        groups: list[Any],
        ranks: Ranks,
        exact: bool = False,
    ) -> None:
        self.model, self._ranks, self.exact = model.to(ranks.device), ranks, exact
        if exact:
            self.forward, self._ordered = model, ReplicatedGradients(model, ranks.device)
        else:
            # Accelerate can pass this option only by its older name.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            self.forward = ranks.accelerator.prepare_model(model, device_placement=False)
        self.optimizer = self.inner = factory(groups)
        self.shards = [
            Shard(name, tuple(p.shape), 0, p, replicated=True)
            for name, p in model.named_parameters()
        ]

    @classmethod
    def arguments(cls, config: Config) -> dict[str, Any]:
        return super().arguments(config) | {"exact": config.exact}

    @staticmethod
    def refusal(needs: Needs) -> str | None:
        if needs.precision == "bf16_weights":
            return "has no precision=bf16_weights, which needs sharding=zero or fsdp"
        for name, p in (
            needs.model.named_parameters() if needs.exact and needs.model is not None else ()
        ):
            if p.requires_grad and p.itemsize < 4:
                return f"cannot hold exact=true for {name}, which is {p.dtype}. Use sharding=zero"
        return None

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager:
        if self.exact:
            return one_backward_pass(lambda: self._ordered.passes)
        return contextlib.nullcontext() if last else self._ranks.accelerator.no_sync(self.forward)

    def standing_in(self) -> contextlib.AbstractContextManager:
        return self._ordered.standing_in() if self.exact else contextlib.nullcontext()

    def gradients(self) -> tuple[list[Shard], float]:
        return (self._ordered.gradient_shards(), 1) if self.exact else super().gradients()

    @contextlib.contextmanager
    def editable_gradients(self) -> Iterator[tuple[dict[str, Tensor], float]]:
        if not self.exact:
            with super().editable_gradients() as found:
                yield found
            return
        # Each piece lies with its owner alone, but a shard here is a whole parameter.
        pieces = {piece.name: piece for piece in self._ordered.gradient_shards()}
        used = self._ranks.sum(dict.fromkeys(pieces, 1))
        wholes, owned = {}, []
        for shard in (shard for shard in self.shards if shard.name in used):
            whole = wholes[shard.name] = shard.values.new_full(shard.shape, -0.0)
            if piece := pieces.get(shard.name):
                part = whole.view(-1)[piece.offset :][: piece.values.numel()]
                owned.append((piece.values, part.view(piece.values.shape).copy_(piece.values)))
            if self._ranks.size > 1:
                dist.all_reduce(whole)
        yield wholes, 1
        for values, part in owned:
            values.copy_(part)

    def grad_norm(self, loss_scale: float) -> Tensor:
        if not self.exact:
            return super().grad_norm(loss_scale)
        self._ordered.gradient_shards()  # waits for them
        return norm.clip(self._ordered, math.inf, 1.0) / loss_scale

    def clip(self, max_norm: float, loss_scale: float) -> Tensor:
        if self.exact:
            return self._ordered.clip_grad_norm_(max_norm, loss_scale)
        gradients = [s.values.grad for s in self.shards if s.values.grad is not None]
        return rescale(gradients, norm_of(gradients, self._ranks.device), max_norm, loss_scale)

    def zero_grad(self) -> None:
        if self.exact:
            self._ordered.clear()
        self.optimizer.zero_grad()

    def refresh(self) -> None:
        """The shards are the parameters."""
