"""The norm of each parameter and of its gradient, from pieces that lie on any ranks."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from isotrain.training.passes import Passes
from isotrain.training.precision import widened
from isotrain.zero import Shard
from isotrain.zero.norm import exact_square

_TILE = 2**20  # elements at a time, which bounds the temporaries


def gradient_norms(passes: Passes, loss_scale: float) -> dict[str, float]:
    """Call before clipping. A parameter without a gradient is left out."""
    pieces, divisor = passes.sharded.gradients()
    return {name: norm / (divisor * loss_scale) for name, norm in _norms(passes, pieces).items()}


def weight_norms(passes: Passes) -> dict[str, float]:
    return _norms(passes, passes.sharded.shards)


@torch.no_grad()
def _norms(passes: Passes, pieces: Iterable[Shard]) -> dict[str, float]:
    square = exact_square if passes.exact else _square
    squares = {
        piece.name: square(_real(piece.values))
        for piece in pieces
        if passes.ranks.rank == 0 or not (piece.replicated or piece.replica)
    }
    totals = passes.tally.add_up(squares)
    names = (name for name, _ in passes.model.named_parameters() if name in totals)
    return {name: math.sqrt(totals[name]) for name in names}


def _real(values: Tensor) -> Tensor:
    values = values.coalesce().values() if values.is_sparse else values
    return (torch.view_as_real(values) if values.is_complex() else values).flatten()


def _square(values: Tensor) -> float:
    return float(sum(widened(tile).square().sum() for tile in values.split(_TILE)))
