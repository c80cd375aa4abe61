"""One normalisation for every layout.

A model returns sums. They are divided by counts over the whole global batch, so that it does not
matter how the batch was cut or on which rank a piece ran.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from isotrain.training import contract
from isotrain.training.batches import MicroBatch
from isotrain.training.precision import widened

Sums = list[tuple[str, Tensor]]  # still on the device
Totals = dict[str, Any]  # floats, or fractions if exact
SAMPLES = "#samples"  # the default denominator
TOKENS = "#tokens"  # for throughput


class Tally:
    """Adds numbers up over micro-batches and ranks."""

    def __init__(self, ranks: Ranks, exact: bool) -> None:
        self.ranks, self.exact = ranks, exact

    def counts(self, model: Any, micro_batches: list[MicroBatch]) -> dict[str, float]:
        """The divisors of the global batch's sums."""
        counts: Totals = {}
        for micro in micro_batches:
            if micro.samples:
                add_to(counts, count(model, micro).items(), self.exact)
        return self.add_up(counts)

    def fetch(self, sums: Sums, norm: Tensor) -> tuple[Totals, float]:
        """Bring an update's numbers to the host together: its only wait for the device."""
        tensors = [*(value for _, value in sums), norm]
        dtype = functools.reduce(torch.promote_types, (t.dtype for t in tensors), torch.float32)
        *values, grad_norm = torch.stack([t.to(norm.device, dtype) for t in tensors]).tolist()
        totals: Totals = {}
        add_to(totals, zip((name for name, _ in sums), values, strict=True), self.exact)
        return totals, grad_norm

    def add_up(self, totals: Mapping[str, Any]) -> dict[str, float]:
        """Over all ranks. If exact, the totals are fractions, which no order of adding rounds."""
        if not self.exact:
            return self.ranks.sum(totals)
        every = self.ranks.gather(dict(totals))
        names = sorted({name for own in every for name in own})
        return {name: float(sum(own.get(name, 0) for own in every)) for name in names}


def count(model: Any, micro: MicroBatch) -> dict[str, Any]:
    own = contract.counts(model, micro.batch)
    return {SAMPLES: micro.samples, TOKENS: _tokens(micro.batch), **own}


def _tokens(batch: Any) -> int:
    """Without the padding: what a mask leaves out, or else what follows a row's last target."""
    if not (isinstance(batch, Mapping) and torch.is_tensor(tokens := batch.get("tokens"))):
        return 0
    for name in ("mask", "attention_mask", "targets"):
        if torch.is_tensor(values := batch.get(name)) and values.shape == tokens.shape:
            kept = (values != -100).flip(-1).cumsum(-1) if name == "targets" else values
            return int(kept.count_nonzero())
    return tokens.numel()


def loss_terms(outputs: dict[str, Tensor], counts: dict[str, float], weight: float) -> list[Tensor]:
    """One micro-batch's share of the objective, times `weight`."""
    return [
        # With nothing to count, the sum is zero too.
        widened(out) * (weight / (counts.get(name, counts[SAMPLES]) or 1))
        for name, out in outputs.items()
        if name.startswith("loss")
    ]


def means(
    sums: dict[str, float], counts: dict[str, float], has_phases: bool = False
) -> dict[str, float]:
    """Each sum over its count, or NaN if that is 0. `loss` is the objective: the losses, added."""
    unknown = sorted(counts.keys() - sums.keys() - {SAMPLES, TOKENS})
    if unknown and not has_phases:  # each phase returns only some of the sums
        raise UserError(f"model.counts names '{unknown[0]}', but the model returns {sorted(sums)}.")
    divisors = {name: counts.get(name, counts[SAMPLES]) for name in sorted(sums)}
    metrics = {name: sums[name] / n if n else math.nan for name, n in divisors.items()}
    terms = [name for name in metrics if name.startswith("loss")]
    counted = [metrics[name] for name in terms if divisors[name]]
    if len(terms) > 1 and "loss" in metrics:
        metrics["loss_main"] = metrics["loss"]
    return metrics | ({"loss": sum(counted) if counted else math.nan} if terms else {})


def add_to(totals: Totals, items: Iterable[tuple[str, Any]], exact: bool) -> None:
    for name, value in items:
        value = float(value)
        totals[name] = totals.get(name, 0) + (
            Fraction(value) if exact and math.isfinite(value) else value
        )
