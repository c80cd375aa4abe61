"""This rank's part of the weights and their gradients, as a loop may read and edit them."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from isotrain.errors import UserError
from isotrain.sharding import Sharding
from isotrain.zero import Shard


class FlatShard(NamedTuple):
    """A stretch of one parameter. It is the whole of it under `ddp`."""

    name: str
    weight: Tensor
    grad: Tensor  # unscaled; zeros for a parameter without a gradient, which is not stepped


def trained(sharded: Sharding) -> list[Shard]:
    stepped = {p for group in sharded.inner.param_groups for p in group["params"]}
    return [shard for shard in sharded.shards if shard.values in stepped]


@contextlib.contextmanager
def editable(
    sharded: Sharding, loss_scale: float | None, void: bool = False
) -> Iterator[list[FlatShard]]:
    """There is no `loss_scale` if there is no gradient. If `void`, the edits go to copies."""
    sharded.wait_for_weights()
    sharded.keep_edits()
    thawed = {name for name, p in sharded.model.named_parameters() if p.requires_grad}
    shards = [s for s in trained(sharded) if s.name in thawed and s.values.numel()]
    none: contextlib.AbstractContextManager = contextlib.nullcontext(({}, 1))
    with sharded.editable_gradients() if loss_scale else none as (pieces, divisor), torch.no_grad():
        factor, flats = divisor * (loss_scale or 1), []
        for shard in shards:
            # These are views, unless a tensor is strided or its weight is offloaded.
            weight = shard.values.detach().flatten()
            piece = pieces.get(shard.name)
            if piece is not None and piece.is_sparse:
                raise UserError(f"trainer.shards() cannot show {shard.name}'s sparse gradient.")
            grad = torch.zeros_like(weight) if piece is None else piece.flatten().to(weight.device)
            grad = grad.div_(factor) if factor != 1 else grad
            flats.append(FlatShard(shard.name, weight.clone() if void else weight, grad))
        yield flats
        if void:
            return
        for shard, (name, weight, grad) in zip(shards, flats, strict=True):
            shard.values.copy_(weight.view(shard.values.shape))
            if name in pieces:
                grad = grad.mul_(factor) if factor != 1 else grad
                pieces[name].copy_(grad.view(pieces[name].shape))
            elif not loss_scale and grad.any():
                raise UserError(
                    f"The loop wrote {name}'s gradient while there was none, and a step would not "
                    "use it. Call trainer.backward(batch) first, or edit `weight`."
                )
    sharded.refresh()


class WeightsCopy:
    """To take edits back."""

    def __init__(self, sharded: Sharding) -> None:
        sharded.wait_for_weights()
        sharded.keep_edits()
        self._sharded = sharded
        self._copies = [(s.values, s.values.detach().to("cpu", copy=True)) for s in sharded.shards]

    @torch.no_grad()
    def restore(self) -> None:
        self._sharded.keep_edits()  # or a later call would bring back what the model still holds
        for values, copy in self._copies:
            values.copy_(copy)
        self._sharded.refresh()
