"""Forward and backward over a global batch, under one normalisation.

A model returns sums. They are divided by counts over the whole global batch, so that it does not
matter how the batch was cut or on which rank a piece ran.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from isotrain.sharding import Sharding
from isotrain.training import buffers, contract
from isotrain.training.batches import MicroBatch
from isotrain.training.contract import check_outputs, hook
from isotrain.training.precision import autocast
from isotrain.training.seeds import reseed

Sums = list[tuple[str, Tensor]]  # still on the device
SAMPLES = "#samples"  # the default denominator
TOKENS = "#tokens"  # for throughput


class Passes:
    def __init__(self, sharded: Sharding, ranks: Ranks, precision: str) -> None:
        self.sharded, self.model, self.ranks = sharded, sharded.model, ranks
        self.autocast = autocast(precision, ranks.device)
        self.checking = self.model.register_forward_hook(check_outputs, prepend=True)
        self._train_mode = mode_setter(self.model)
        self._train_mode()

    def accumulate(self, micro_batches: list[MicroBatch], scale: float) -> tuple[Sums, dict]:
        """Leave the gradient of the global batch's objective, times `scale`."""
        counts = self.ranks.sum(self._count(micro_batches))
        sums: Sums = []
        for micro in micro_batches:
            # Every strategy averages over ranks, which the factor undoes.
            weight = scale * self.ranks.size if micro.samples else 0.0
            guard = contextlib.nullcontext() if micro.samples else buffers.on_copies(self.model)
            with self.sharded.accumulating(last=micro is micro_batches[-1]), guard:
                outputs = self.forward(self.sharded.forward, micro)
                objective(outputs, counts, weight).backward()
            if micro.samples:
                sums += [(name, out.detach()) for name, out in outputs.items() if out.ndim == 0]
        return sums, counts

    def fetch(self, sums: Sums, norm: Tensor) -> tuple[dict[str, float], float]:
        """Bring an update's numbers to the host together: its only wait for the device."""
        return fetch(sums, norm)

    @torch.no_grad()
    def evaluate(self, shares: Iterable[list[MicroBatch]]) -> dict[str, float]:
        """The metrics of a whole data set, in which every sample counts once."""
        self.model.eval()
        sums: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        rows = []
        wants_rows = hook(self.model, "metrics") is not None
        for (micro,) in shares:
            outputs = self.forward(self.model, micro)
            if micro.samples:
                _add(counts, self._count([micro]).items())
                _add(sums, ((name, out) for name, out in outputs.items() if out.ndim == 0))
                rows.append({n: out.cpu() for n, out in outputs.items() if out.ndim and wants_rows})
        metrics = means(self.ranks.sum(sums), self.ranks.sum(counts))
        if wants_rows:
            metrics |= self._whole_set_metrics(self.ranks.gather(rows))
        self._train_mode()
        return {f"val/{name}": value for name, value in metrics.items()}

    def _whole_set_metrics(self, by_rank: list[list[dict[str, Tensor]]]) -> dict[str, float]:
        size = len(by_rank)
        rows = [by_rank[i % size][i // size] for i in range(sum(map(len, by_rank)))]
        joined = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
        joined = {n: t.float() if t.dtype == torch.bfloat16 else t for n, t in joined.items()}
        metrics: Any = self.model.metrics(joined)
        if not isinstance(metrics, Mapping):
            raise UserError(f"model.metrics must return a dict of numbers, not {metrics!r:.80}.")
        return {name: float(value) for name, value in metrics.items()}

    def forward(self, forward: nn.Module, micro: MicroBatch) -> dict[str, Tensor]:
        batch = micro.on(self.ranks.device)
        reseed(micro.seed, device=self.ranks.device)
        with self.autocast:
            return forward(batch)

    def _count(self, micro_batches: list[MicroBatch]) -> dict[str, float]:
        counts: dict[str, float] = defaultdict(float)
        for micro in micro_batches:
            if micro.samples:
                _add(counts, count(self.model, micro).items())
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


def fetch(sums: Sums, norm: Tensor) -> tuple[dict[str, float], float]:
    tensors = [*(value for _, value in sums), norm]
    *values, grad_norm = torch.stack([t.float().to(norm.device) for t in tensors]).tolist()
    totals: dict[str, float] = defaultdict(float)
    _add(totals, zip((name for name, _ in sums), values, strict=True))
    return totals, grad_norm


def means(sums: dict[str, float], counts: dict[str, float]) -> dict[str, float]:
    """Each sum over its count. `loss` is the objective: all the losses, added."""
    if unknown := sorted(counts.keys() - sums.keys() - {SAMPLES, TOKENS}):
        raise UserError(f"model.counts names '{unknown[0]}', but the model returns {sorted(sums)}.")
    metrics = {name: sums[name] / (counts.get(name, counts[SAMPLES]) or 1) for name in sorted(sums)}
    losses = [value for name, value in metrics.items() if name.startswith("loss")]
    if len(losses) > 1 and "loss" in metrics:
        metrics["loss_main"] = metrics["loss"]
    return metrics | {"loss": sum(losses)}


def _add(totals: dict[str, float], items: Iterable[tuple[str, Any]]) -> None:
    for name, value in items:
        totals[name] += float(value)


def _is_frozen(module: nn.Module) -> bool:
    flags = [parameter.requires_grad for parameter in module.parameters()]
    return bool(flags) and not any(flags)
