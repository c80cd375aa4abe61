"""Forward and backward passes in plain PyTorch, which share no code with the trainer's."""

import contextlib
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.commands.verify.sample import validation_sample
from isotrain.errors import RunFailed
from isotrain.launch.ranks import Ranks
from isotrain.runs.job import Job
from isotrain.training import contract
from isotrain.training.batches import MicroBatch
from isotrain.training.buffers import same_values
from isotrain.training.contract import hook
from isotrain.training.precision import LossScaler, autocast
from isotrain.training.reports import sort_out
from isotrain.training.seeds import reseed
from isotrain.zero.torch_internals import BatchNorm


def forward_pass(job: Job, ranks: Ranks, model: Any, micro: MicroBatch) -> dict[str, Tensor]:
    precision = job.config.precision
    reseed(micro.seed, device=ranks.device)
    named = model.named_parameters() if precision == "bf16_weights" else ()
    halves = {name: p.bfloat16() for name, p in named if p.dtype == torch.float32}
    with autocast(precision, ranks.device, job.config.exact):
        return torch.func.functional_call(model, halves, (micro.on(ranks.device),))


def _counts(model: Any, micro_batches: list[MicroBatch]) -> dict[str, float]:
    """What each sum is divided by."""
    stated: Any = Counter()
    for micro in micro_batches:
        stated.update({name: float(n) for name, n in contract.counts(model, micro.batch).items()})
    samples = sum(micro.samples for micro in micro_batches)
    return defaultdict(lambda: samples, stated)


def gradient(
    job: Job, ranks: Ranks, model: Any, micro_batches: list[MicroBatch], rows: list | None = None
) -> dict:
    """Leaves the gradient in the model, and each micro-batch's outputs in `rows`."""
    counts, start = _counts(model, micro_batches), copy_buffers(model)
    scale, rows = LossScaler.for_precision(job.config.precision).scale, [] if rows is None else rows
    while scale >= 1:
        model.zero_grad()
        rows.clear()
        total = 0.0
        with lone_values_allowed(model):
            for micro in micro_batches:
                outputs = forward_pass(job, ranks, model, micro)
                terms = {name: out for name, out in outputs.items() if name.startswith("loss")}
                loss: Any = sum(term.float() / (counts[name] or 1) for name, term in terms.items())
                (loss * scale).backward()
                total += loss.item()
                rows.append({name: out for name, out in outputs.items() if out.ndim})
        gradients = [p.grad.div_(scale) for p in model.parameters() if p.grad is not None]
        if (norm := nn.utils.get_total_norm(gradients)).isfinite():
            # A step down, so that a layout's other order of summation does not overflow either.
            values = {"loss": total, "grad_norm": float(norm), "scale": max(1.0, scale / 8)}
            return {name: torch.tensor(v, dtype=torch.float64) for name, v in values.items()}
        set_buffers(model, start)
        scale /= 2
    raise RunFailed("The gradient is not finite in plain PyTorch.")


@contextlib.contextmanager
def lone_values_allowed(model: nn.Module) -> Iterator[None]:
    """BatchNorm normalises one value per channel by the statistics that it has on entering here."""
    norms = [m for m in model.modules() if isinstance(m, BatchNorm) and m.running_mean is not None]

    def forward(module: Any, mean: Tensor, variance: Tensor, x: Tensor) -> Tensor:
        if module.training and x.numel() == x.shape[1]:
            return F.batch_norm(x, mean, variance, module.weight, module.bias, eps=module.eps)
        return type(module).forward(module, x)

    for m in norms:
        statistics: Any = m.running_mean, m.running_var
        vars(m)["forward"] = functools.partial(forward, m, *map(torch.clone, statistics))
    yield
    for m in norms:
        del vars(m)["forward"]


@torch.no_grad()
def validate(job: Job, ranks: Ranks, model: Any, step: int) -> dict[str, Tensor]:
    sets = {name: [m for (m,) in shares] for name, shares in validation_sample(job, ranks).items()}
    metrics: dict[str, Any] = {}
    # Named sets are pooled too.
    for name, micro_batches in ({"": sum(sets.values(), [])} | sets if sets else {}).items():  # noqa: RUF017
        outputs = [forward_pass(job, ranks, model, micro) for micro in micro_batches]
        found = _means(outputs, _counts(model, micro_batches))
        if name in sets and (whole_set := hook(model, "metrics")):
            rows = {key: values.cpu() for key, values in join_rows(outputs).items()}
            found |= sort_out(whole_set(rows), "metrics", matrices_are_images=False)
        metrics |= {f"{name}/{key}".lstrip("/"): value for key, value in found.items()}
    if on_evaluation := hook(model, "on_evaluation"):
        reseed("on_evaluation", job.config.seed, device=ranks.device)
        with autocast(job.config.precision, ranks.device, job.config.exact):
            metrics |= sort_out(on_evaluation(step), "on_evaluation", matrices_are_images=True)
    numbers = {name: value for name, value in metrics.items() if isinstance(value, float)}
    return {f"val/{name}": torch.tensor(x, dtype=torch.float64) for name, x in numbers.items()}


def _means(outputs: list[dict[str, Tensor]], counts: dict[str, float]) -> dict[str, Any]:
    means: dict[str, float] = defaultdict(float)
    for name, out in (item for one in outputs for item in one.items() if item[1].ndim == 0):
        means[name] += float(out) / (counts[name] or math.nan)
    losses = [value for name, value in means.items() if name.startswith("loss") and counts[name]]
    return means | {"loss_main": means["loss"], "loss": sum(losses) if losses else math.nan}


def join_rows(outputs: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    joined = {}
    for name in dict.fromkeys(name for one in outputs for name, out in one.items() if out.ndim):
        parts = [one[name] for one in outputs if name in one]
        is_id = parts[0].dtype in (torch.long, torch.int, torch.short, torch.int8)
        for axis in range(1, parts[0].ndim):
            longest, later = max(part.shape[axis] for part in parts), parts[0].ndim - 1 - axis
            fill = -100 if is_id and "mask" not in name else 0
            ends = ([0] * (2 * later + 1) + [longest - part.shape[axis]] for part in parts)
            parts = [F.pad(part, end, value=fill) for part, end in zip(parts, ends, strict=True)]
        joined[name] = torch.cat(parts)
    return {name: t.float() if t.dtype == torch.bfloat16 else t for name, t in joined.items()}


def copy_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: buffer.clone() for name, buffer in model.named_buffers()}


@torch.no_grad()
def set_buffers(model: nn.Module, values: dict[str, Tensor]) -> None:
    for name, buffer in model.named_buffers():
        # A cache that has grown stays, since attributes may go with it.
        fits = name in values and values[name].shape == buffer.shape
        if fits and not same_values(buffer, values[name]):
            buffer.copy_(values[name])
