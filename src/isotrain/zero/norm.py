"""The norm of a gradient that is spread over the ranks, and clipping by it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .peers import Peers
from .plan import EXACT_UNIT
from .reducer import Reducer

_NOT_FINITE = 255  # fp32's largest exponent


def clip(reducer: Reducer, max_norm: float, grad_scale: float) -> Tensor:
    """Note the factor that unscales and clips in `reducer.scale`. Returns the norm before it."""
    ranges = [chunk.grad for chunk in reducer.chunks if chunk.grad is not None]
    if reducer.exact:
        total = exact_norm(ranges, reducer.peers)
    else:
        wide = any(c.spec.dtype in (torch.float64, torch.complex128) for c in reducer.chunks)
        zero = torch.zeros(
            (), dtype=torch.double if wide else torch.float, device=reducer.peers.device
        )
        squares = [torch.vdot(values, values).real for values in ranges]
        total = reducer.peers.sum(torch.stack([zero, *squares]).sum()).sqrt()
    reducer.scale = reducer.scale / grad_scale
    norm = total * reducer.scale / reducer.divisor
    if max_norm != torch.inf:
        reducer.scale = reducer.scale * (max_norm / (norm + 1e-6)).clamp(max=1.0)
    return norm


def exact_norm(ranges: list[Tensor], peers: Peers) -> Tensor:
    """The norm of all ranks' flat `ranges`: the same bits however the gradient is cut.

    Squares are summed in rows of `EXACT_UNIT` elements, which no cut divides. The rows' sums are
    then added as integers, one total for each exponent, and integers add up alike in any order.
    """
    totals = torch.zeros(_NOT_FINITE + 1, dtype=torch.long, device=peers.device)
    if norms := [norm for values in ranges for norm in _row_norms(values)]:
        bits = torch.cat(norms).square_().view(torch.int32).long()
        exponents = (bits >> 23) & _NOT_FINITE
        mantissas = (bits & (2**23 - 1)) | ((exponents > 0).long() << 23)
        totals.index_add_(0, exponents.clamp(min=1), mantissas)
    totals = peers.sum(totals)
    powers = torch.arange(_NOT_FINITE + 1, dtype=torch.double, device=peers.device) - 150
    norm = (totals * powers.exp2()).sum().sqrt().float()
    return norm.masked_fill(totals[_NOT_FINITE] > 0, torch.inf)


def _row_norms(values: Tensor) -> Iterator[Tensor]:
    """In tiles of one shape, since a reduction chooses its order by the shape."""
    values = torch.view_as_real(values) if values.is_complex() else values
    height = 2**15 if values.is_cuda else 2**9
    for tile in values.view(-1, EXACT_UNIT).split(height):
        rows = len(tile)
        if 0 < rows < height:
            tile = torch.nn.functional.pad(tile, (0, 0, 0, height - rows))
        yield torch.linalg.vector_norm(tile, dim=1)[:rows].float()
