"""The norm of each parameter and of its gradient, from pieces that lie on any ranks."""

import math
from collections.abc import Iterable
from fractions import Fraction

import torch
from torch import Tensor

from isotrain.training.passes import Passes
from isotrain.zero import Shard

_TILE = 2**20  # elements at a time, which bounds the temporaries


def gradient_norms(passes: Passes, loss_scale: float) -> dict[str, float]:
    """Call before clipping. A parameter without a gradient is left out."""
    pieces, divisor = passes.sharded.gradients()
    return {name: norm / (divisor * loss_scale) for name, norm in _norms(passes, pieces).items()}


def weight_norms(passes: Passes) -> dict[str, float]:
    return _norms(passes, passes.sharded.shards)


@torch.no_grad()
def _norms(passes: Passes, pieces: Iterable[Shard]) -> dict[str, float]:
    square = _exact_square if passes.exact else _square
    squares = {
        piece.name: sum(map(square, _real(piece.values).split(_TILE)))
        for piece in pieces
        if passes.ranks.rank == 0 or not (piece.replicated or piece.replica)
    }
    totals = passes.add_up({name: x if passes.exact else float(x) for name, x in squares.items()})
    names = (name for name, _ in passes.model.named_parameters() if name in totals)
    return {name: math.sqrt(totals[name]) for name in names}


def _real(values: Tensor) -> Tensor:
    values = values.coalesce().values() if values.is_sparse else values
    return (torch.view_as_real(values) if values.is_complex() else values).flatten()


def _square(tile: Tensor) -> Tensor:
    return tile.float().square().sum()


def _exact_square(tile: Tensor) -> Fraction | float:
    """The squares are added as integers, one total for each exponent, so that no cut matters."""
    if not tile.isfinite().all():
        return math.inf
    mantissas, exponents = tile.float().double().square().frexp()  # from 2**-298 to 2**256
    totals = torch.zeros(600, dtype=torch.long, device=tile.device)
    totals.index_add_(0, exponents + 300, (mantissas * 2**40).long())
    return Fraction(sum(total << place for place, total in enumerate(totals.tolist())), 2**340)
