"""Forward and backward over a global batch, under one normalisation.

A model returns sums. They are divided by counts over the whole global batch, so that it does not
matter how the batch was cut or on which rank a piece ran.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from isotrain.sharding import Sharding
from isotrain.training import buffers, contract
from isotrain.training.batches import MicroBatch
from isotrain.training.contract import check_outputs, hook
from isotrain.training.norms import BatchNorms, SpectralNorms
from isotrain.training.precision import autocast
from isotrain.training.seeds import reseed

Sums = list[tuple[str, Tensor]]  # still on the device
Rows = dict[str, Tensor]  # outputs with a row for each sample
Totals = dict[str, Any]  # floats, or fractions if exact
SAMPLES = "#samples"  # the default denominator
TOKENS = "#tokens"  # for throughput


class Passes:
    def __init__(self, sharded: Sharding, ranks: Ranks, precision: str) -> None:
        self.sharded, self.model, self.ranks = sharded, sharded.model, ranks
        self.exact = sharded.exact
        self.autocast = autocast(precision, ranks.device, self.exact)
        self.checking = self.model.register_forward_hook(check_outputs, prepend=True)
        self.rows: list[Rows] = []  # of the last update, if `after_update` wants them
        self.latest: MicroBatch | None = None
        self._batch_norms = BatchNorms(self.model, ranks)
        self._spectral_norms = SpectralNorms(self.model, ranks)
        self.train_mode = mode_setter(self.model)
        self.train_mode()

    def accumulate(self, micro_batches: list[MicroBatch], scale: float) -> tuple[Sums, dict]:
        """Leave the gradient of the global batch's objective, times `scale`."""
        counts = self.add_up(self._count(micro_batches))
        # Unless it is exact, a strategy averages over the ranks, which this factor undoes.
        weight = scale * (1 if self.exact else self.ranks.size)
        outputs = self._train_on(micro_batches, counts, weight)
        if not self._spectral_norms.finish():
            self.sharded.zero_grad()
            outputs = self._train_on(micro_batches, counts, weight)
            self._spectral_norms.finish()
        self._batch_norms.finish()
        self.rows = [{name: out for name, out in one.items() if out.ndim} for one in outputs]
        return [item for one in outputs for item in one.items() if item[1].ndim == 0], counts

    def _train_on(self, micro_batches: list[MicroBatch], counts: dict, weight: float) -> list[Rows]:
        wants_rows, kept = hook(self.model, "after_update") is not None, []
        self._batch_norms.begin()
        self._spectral_norms.begin()
        for micro in micro_batches:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self._batch_norms.micro_batch())
                stack.enter_context(self._spectral_norms.micro_batch(real=micro.samples > 0))
                stack.enter_context(self.sharded.accumulating(last=micro is micro_batches[-1]))
                if not micro.samples:
                    stack.enter_context(buffers.on_copies(self.model))
                    stack.enter_context(self.sharded.standing_in())
                outputs = self.forward(self.sharded.forward, micro)
                objective(outputs, counts, weight if micro.samples else 0.0).backward()
            if micro.samples:
                kept.append({n: t.detach() for n, t in outputs.items() if wants_rows or not t.ndim})
        return kept

    def fetch(self, sums: Sums, norm: Tensor) -> tuple[dict[str, float], float]:
        """Bring an update's numbers to the host together: its only wait for the device."""
        return fetch(sums, norm, self.exact)

    def add_up(self, totals: Mapping[str, Any]) -> dict[str, float]:
        """Over all ranks. If exact, the totals are fractions, which no order of adding rounds."""
        if not self.exact:
            return self.ranks.sum(totals)
        every = self.ranks.gather(dict(totals))
        names = sorted({name for own in every for name in own})
        return {name: float(sum(own.get(name, 0) for own in every)) for name in names}

    def joined(self, rows: list[Rows]) -> Rows:
        """The per-sample outputs of all ranks' micro-batches, in order, on the host."""
        # Copied, because pickling a view takes all of its base along.
        mine = [{name: out.to("cpu", copy=True) for name, out in one.items()} for one in rows]
        by_rank, size = self.ranks.gather(mine), self.ranks.size
        ordered = [by_rank[i % size][i // size] for i in range(sum(map(len, by_rank)))]
        names = dict.fromkeys(name for one in ordered for name in one)
        return {name: _stack(name, [one[name] for one in ordered if name in one]) for name in names}

    def forward(self, forward: nn.Module, micro: MicroBatch) -> dict[str, Tensor]:
        batch, self.latest = micro.on(self.ranks.device), micro
        reseed(micro.seed, device=self.ranks.device)
        with self.autocast:
            return forward(batch)

    def _count(self, micro_batches: list[MicroBatch]) -> Totals:
        counts: Totals = {}
        for micro in micro_batches:
            if micro.samples:
                add_to(counts, count(self.model, micro).items(), self.exact)
        return counts


def mode_setter(model: nn.Module) -> Callable[[], None]:
    """Like `model.train`, but what is now frozen and in eval mode, such as a teacher, stays so."""
    still = [module for module in model.modules() if not module.training and _is_frozen(module)]

    def set_mode() -> None:
        model.train()
        for module in still:
            module.eval()

    return set_mode


def count(model: Any, micro: MicroBatch) -> dict[str, Any]:
    tokens = micro.batch.get("tokens") if isinstance(micro.batch, Mapping) else None
    return {
        SAMPLES: micro.samples,
        TOKENS: tokens.numel() if torch.is_tensor(tokens) else 0,
        **contract.counts(model, micro.batch),
    }


def objective(outputs: dict[str, Tensor], counts: dict[str, float], weight: float) -> Tensor:
    terms = [
        # With nothing to count, the sum is zero too.
        out.float() * (weight / (counts.get(name, counts[SAMPLES]) or 1))
        for name, out in outputs.items()
        if name.startswith("loss")
    ]
    return sum(terms[1:], terms[0])


def fetch(sums: Sums, norm: Tensor, exact: bool = False) -> tuple[dict[str, float], float]:
    tensors = [*(value for _, value in sums), norm]
    *values, grad_norm = torch.stack([t.float().to(norm.device) for t in tensors]).tolist()
    totals: Totals = {}
    add_to(totals, zip((name for name, _ in sums), values, strict=True), exact)
    return totals, grad_norm


def means(sums: dict[str, float], counts: dict[str, float]) -> dict[str, float]:
    """Each sum over its count, or NaN if that is 0. `loss` is the objective: the losses, added."""
    if unknown := sorted(counts.keys() - sums.keys() - {SAMPLES, TOKENS}):
        raise UserError(f"model.counts names '{unknown[0]}', but the model returns {sorted(sums)}.")
    divisors = {name: counts.get(name, counts[SAMPLES]) for name in sorted(sums)}
    metrics = {name: sums[name] / n if n else math.nan for name, n in divisors.items()}
    terms = [name for name in metrics if name.startswith("loss")]
    counted = [metrics[name] for name in terms if divisors[name]]
    if len(terms) > 1 and "loss" in metrics:
        metrics["loss_main"] = metrics["loss"]
    return metrics | {"loss": sum(counted) if counted else math.nan}


def _stack(name: str, parts: list[Tensor]) -> Tensor:
    """Rows of several sizes are padded at their ends: token ids with -100, all else with 0."""
    if len({part.ndim for part in parts}) > 1:
        raise UserError(f"The output '{name}' has more axes in some micro-batches than in others.")
    shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in parts))
    is_id = dtype.is_signed and not (dtype.is_floating_point or dtype.is_complex or "mask" in name)
    whole = torch.full((sum(map(len, parts)), *shape), -100 if is_id else 0, dtype=dtype)
    for rows, part in zip(whole.split([len(part) for part in parts]), parts, strict=True):
        rows[tuple(map(slice, part.shape))] = part
    return whole.float() if dtype == torch.bfloat16 else whole


def add_to(totals: Totals, items: Iterable[tuple[str, Any]], exact: bool) -> None:
    for name, value in items:
        value = float(value)
        totals[name] = totals.get(name, 0) + (
            Fraction(value) if exact and math.isfinite(value) else value
        )


def _is_frozen(module: nn.Module) -> bool:
    flags = [parameter.requires_grad for parameter in module.parameters()]
    return bool(flags) and not any(flags)
