"""The norm of a gradient that is spread over the ranks, and clipping by it."""

from collections.abc import Iterator
from fractions import Fraction

import torch
from torch import Tensor

from .peers import Peers
from .plan import EXACT_UNIT
from .reducer import Reducer

_NOT_FINITE = 255  # fp32's largest exponent
_BIAS = 150  # an fp32 number is its integer mantissa times 2 ** (exponent - _BIAS)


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
    """The norm of all ranks' flat `ranges`: the same bits however the gradient is cut."""
    totals = peers.sum(_squares_by_exponent(ranges, peers.device))
    powers = torch.arange(_NOT_FINITE + 1, dtype=torch.double, device=peers.device) - _BIAS
    norm = (totals * powers.exp2()).sum().sqrt().float()
    return norm.masked_fill(totals[_NOT_FINITE] > 0, torch.inf)


def exact_square(values: Tensor) -> Fraction | float:
    """One shard's squared norm. Those of a tensor's shards add up alike however `exact` cut it."""
    flat = values.flatten().to(torch.promote_types(values.dtype, torch.float32))
    flat = torch.nn.functional.pad(flat, (0, -len(flat) % EXACT_UNIT))
    *totals, not_finite = _squares_by_exponent([flat], flat.device).tolist()
    total = sum(total << exponent for exponent, total in enumerate(totals))
    return torch.inf if not_finite else Fraction(total, 2**_BIAS)


def _squares_by_exponent(ranges: list[Tensor], device: torch.device) -> Tensor:
    """Squares are summed in rows of `EXACT_UNIT` elements, which no cut divides.

    The rows' sums are then added as integers, one total for each exponent, and integers add up
    alike in any order.
    """
    totals = torch.zeros(_NOT_FINITE + 1, dtype=torch.long, device=device)
    if norms := [norm for values in ranges for norm in _row_norms(values)]:
        bits = torch.cat(norms).square_().view(torch.int32).long()
        exponents = (bits >> 23) & _NOT_FINITE
        mantissas = (bits & (2**23 - 1)) | ((exponents > 0).long() << 23)
        totals.index_add_(0, exponents.clamp(min=1), mantissas)
    return totals


def _row_norms(values: Tensor) -> Iterator[Tensor]:
    """In tiles of one shape, since a reduction chooses its order by the shape."""
    values = torch.view_as_real(values) if values.is_complex() else values
    height = 2**15 if values.is_cuda else 2**9
    for tile in values.view(-1, EXACT_UNIT).split(height):
        rows = len(tile)
        if 0 < rows < height:
            tile = torch.nn.functional.pad(tile, (0, 0, 0, height - rows))
        yield torch.linalg.vector_norm(tile, dim=1)[:rows].float()
