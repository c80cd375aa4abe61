"""The model's `batch_loss` over a global batch, in the memory of one micro-batch.

This is gradient caching. The rows of all micro-batches are collected without gradients. The loss
of the joined rows gives a gradient for each row. Each micro-batch then runs again, with the same
random numbers, and backpropagates its own rows' share of that gradient.

The loss is computed at the end of each rank's first forward pass, where every strategy has the
model's parameters at hand. Only rank 0's counts for the parameters that the loss itself uses.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from isotrain.training import buffers
from isotrain.training.batches import MicroBatch
from isotrain.training.contract import batch_losses
from isotrain.training.precision import widened
from isotrain.training.rows import Rows, corner, in_batch_order, join, rows_of
from isotrain.training.seeds import reseed

COUPLED = "#coupled"  # an output whose gradient is that of `batch_loss`; its value means nothing


class Coupling:
    """One rank's side of it, for one sweep over an update's micro-batches."""

    def __init__(
        self,
        ranks: Ranks,
        gather: Callable[[list[Rows]], list[Rows]],
        collected: list[Rows] | None,
        weight: float,
    ) -> None:
        """Without `collected`, every rank has one micro-batch, whose own pass gives the rows."""
        self._ranks, self._gather, self._weight = ranks, gather, weight
        self._parts = None if collected is None else gather(collected)
        self._turn = 0
        self._gradients: Rows = {}  # for the joined rows
        self.values: dict[str, Tensor] = {}

    def term(self, model: Any, micro: MicroBatch, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """What this micro-batch adds to its objective. `outputs` still have their graph."""
        terms, real = [], micro.samples > 0
        if self._parts is None:
            self._parts = self._gather([rows_of(outputs, micro.places)] if real else [])
        if self._turn == 0 and any(self._parts):
            terms = self._compute_loss(model, join(self._parts), micro.batch_seed)
        if taken := sorted(self.values.keys() & outputs.keys()):
            raise UserError(f"model.forward and model.batch_loss both return '{taken[0]}'.")
        place = self._turn * self._ranks.size + self._ranks.rank
        for name, gradient in self._gradients.items():
            if name in outputs and outputs[name].requires_grad:
                first = sum(len(part[name]) for part in self._parts[:place] if name in part)
                share = corner(gradient[first:], outputs[name]) if real else 0.0
                terms.append((outputs[name] * share).sum().real)
        self._turn += 1
        return {COUPLED: sum(terms[1:], terms[0])} if terms else {}

    def _compute_loss(self, model: Any, joined: Rows, seed: int) -> list[Tensor]:
        device, counts = self._ranks.device, self._ranks.rank == 0
        rows = for_batch_loss(joined, device)
        leaves = {n: t.requires_grad_() for n, t in rows.items() if _is_differentiable(t)}
        reseed("batch_loss", seed, device=device)
        # A BatchNorm inside the loss moves once, as if in the first micro-batch.
        with contextlib.nullcontext() if counts else buffers.on_copies(model):
            values = batch_losses(model, in_batch_order(rows))
        self.values = {name: value.detach() for name, value in values.items()}
        losses = [widened(x) for n, x in values.items() if n.startswith("loss") and x.requires_grad]
        if not losses:
            return []
        total = torch.stack(losses).sum() * self._weight
        if leaves:
            with torch.autocast(device.type, enabled=False):
                found = torch.autograd.grad(
                    total, list(leaves.values()), retain_graph=True, allow_unused=True
                )
            self._gradients = {n: g for n, g in zip(leaves, found, strict=True) if g is not None}
        # The other ranks go through the same backward pass, which sharded weights need.
        return [total * float(counts)]


def for_batch_loss(rows: Rows, device: torch.device) -> Rows:
    return {n: (t.float() if t.dtype == torch.half else t).to(device) for n, t in rows.items()}


def _is_differentiable(tensor: Tensor) -> bool:
    return torch.is_tensor(tensor) and (tensor.is_floating_point() or tensor.is_complex())
