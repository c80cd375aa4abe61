"""Forward and backward passes in plain PyTorch, which share no code with the trainer's."""

import contextlib
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from isotrain.commands.verify.sample import validation_sample
from isotrain.config.schema import PhaseConfig
from isotrain.errors import RunFailed
from isotrain.launch.ranks import Ranks
from isotrain.runs.job import Job
from isotrain.training import contract
from isotrain.training.batches import MicroBatch
from isotrain.training.buffers import same_values
from isotrain.training.contract import hook
from isotrain.training.evaluation import MetricObjects, with_gradients_if_needed
from isotrain.training.precision import LossScaler, autocast, widened
from isotrain.training.reports import to_loggable
from isotrain.training.rows import Items, cut, rows_of
from isotrain.training.seeds import reseed
from isotrain.zero.torch_internals import BatchNorm


class _Methods(nn.Module):
    """`functional_call` reaches only `forward`, so this one calls any method of the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, method: str, *arguments: Any) -> Any:
        return getattr(self.model, method)(*arguments)


def _call(job: Job, ranks: Ranks, model: Any, method: str, *arguments: Any) -> Any:
    precision, methods = job.config.precision, _Methods(model)
    named = methods.named_parameters() if precision == "bf16_weights" else ()
    halves = {name: p.bfloat16() for name, p in named if p.dtype == torch.float32}
    with autocast(precision, ranks.device, job.config.exact):
        return torch.func.functional_call(methods, halves, (method, *arguments))


@torch.no_grad()
def prepared(job: Job, ranks: Ranks, model: Any, micro: MicroBatch) -> MicroBatch:
    if micro.prepared or not hook(model, "before_forward"):
        return micro
    start, modes = copy_buffers(model), {module: module.training for module in model.modules()}
    reseed("before_forward", micro.seed, device=ranks.device)
    batch = _call(job, ranks, model, "before_forward", micro.on(ranks.device))
    set_buffers(model, start)
    for module, training in modes.items():
        module.training = training
    return micro._replace(batch=batch, prepared=True)


def forward_pass(
    job: Job, ranks: Ranks, model: Any, micro: MicroBatch, phase: str | None = None
) -> dict[str, Tensor]:
    """Its rows keep their graph."""
    has_phases = bool(job.config.trainer.phases)
    batch = prepared(job, ranks, model, micro).on(ranks.device)
    reseed(micro.seed, device=ranks.device)
    outputs = _call(job, ranks, model, "__call__", batch, *[phase] * has_phases)
    checked = contract.check_outputs(model, outputs, has_phases)
    return {
        name: outputs[name] if torch.is_tensor(out) and out.ndim else out
        for name, out in checked.items()
    }


def _batch_loss(job: Job, ranks: Ranks, model: Any, rows: dict, seed: int) -> dict[str, Tensor]:
    rows = {name: t.float() if t.dtype == torch.half else t for name, t in rows.items()}
    reseed("batch_loss", seed, device=ranks.device)
    found = _call(job, ranks, model, "batch_loss", rows) if rows else {}
    return {name: widened(torch.as_tensor(value)) for name, value in found.items()}


def _counts(model: Any, micro_batches: list[MicroBatch]) -> dict[str, float]:
    """What each sum is divided by."""
    stated: Any = Counter()
    for micro in micro_batches:
        stated.update({name: float(n) for name, n in contract.counts(model, micro.batch).items()})
    samples = sum(micro.samples for micro in micro_batches)
    return defaultdict(lambda: samples, stated)


def gradient(
    job: Job,
    ranks: Ranks,
    model: Any,
    micro_batches: list[MicroBatch],
    rows: list | None = None,
    phase: PhaseConfig | None = None,
) -> dict:
    """Leaves the gradient in the model, and each micro-batch's outputs in `rows`.

    With `batch_loss`, it holds the graphs of all micro-batches at once.
    """
    micro_batches = [prepared(job, ranks, model, micro) for micro in micro_batches]
    couples, named = hook(model, "batch_loss"), model.named_parameters(remove_duplicate=False)
    stepped = {p for name, p in named if phase is None or phase.matches(name)}
    counts, start = _counts(model, micro_batches), copy_buffers(model)
    scale, rows = LossScaler.for_precision(job.config.precision).scale, [] if rows is None else rows
    while scale >= 1:
        model.zero_grad()
        rows.clear()
        total, waiting = 0.0, []
        with lone_values_allowed(model):
            for micro in micro_batches:
                outputs = forward_pass(job, ranks, model, micro, phase.name if phase else None)
                terms = {name: out for name, out in outputs.items() if name.startswith("loss")}
                loss: Any = sum(widened(term) / (counts[name] or 1) for name, term in terms.items())
                rows.append({name: out for name, out in outputs.items() if out.ndim})
                if couples:
                    waiting.append(loss)
                else:
                    (loss * scale).backward()
                    total += loss.item()
            if couples:
                joined = join_rows(rows, micro_batches)
                found = _batch_loss(job, ranks, model, joined, micro.batch_seed)
                loss = sum(waiting) + sum(x for name, x in found.items() if name.startswith("loss"))
                (loss * scale).backward()
                total = loss.item()
        rows[:] = [{name: out.detach() for name, out in one.items()} for one in rows]
        for parameter in set(model.parameters()) - stepped:
            parameter.grad = None
        gradients = [
            p.grad.div_(scale).to_dense() for p in model.parameters() if p.grad is not None
        ]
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
    metrics: dict[str, Any] = {}
    all_batches, all_outputs, size = [], [], job.config.trainer.batch_size
    for name, shares in validation_sample(job, ranks).items():
        micro_batches = [prepared(job, ranks, model, micro) for (micro,) in shares]
        MetricObjects(model).reset()
        passes = (functools.partial(forward_pass, job, ranks, model, m) for m in micro_batches)
        outputs = list(map(with_gradients_if_needed, passes))
        rows, samples = join_rows(outputs), sum(micro.samples for micro in micro_batches)
        edges = list(itertools.accumulate((m.samples for m in micro_batches), initial=0))
        for start in range(0, samples, size) if hook(model, "batch_loss") else ():
            group = join_rows(  # padded to the widest of its own micro-batches
                [
                    cut(rows_of(one), slice(max(0, start - first), start + size - first))
                    for one, (first, last) in zip(outputs, itertools.pairwise(edges), strict=False)
                    if first < start + size and start < last
                ]
            )
            values = _batch_loss(job, ranks, model, group, start)
            outputs.append({key: x * min(size, samples - start) for key, x in values.items()})
        found = _means(outputs, _counts(model, micro_batches))
        if whole_set := hook(model, "metrics"):
            rows = {key: values.to("cpu") for key, values in rows.items()}
            found |= to_loggable(whole_set(rows), "metrics", matrices_are_images=False)
        metrics |= {f"{name}/{key}".lstrip("/"): value for key, value in found.items()}
        all_batches += micro_batches
        all_outputs += outputs
    metrics = _means(all_outputs, _counts(model, all_batches)) | metrics  # named sets are pooled
    if on_evaluation := hook(model, "on_evaluation"):
        reseed("on_evaluation", job.config.seed, device=ranks.device)
        with autocast(job.config.precision, ranks.device, job.config.exact):
            metrics |= to_loggable(on_evaluation(step), "on_evaluation", matrices_are_images=True)
    numbers = {name: value for name, value in metrics.items() if isinstance(value, float)}
    return {f"val/{name}": torch.tensor(x, dtype=torch.float64) for name, x in numbers.items()}


def scalar_means(
    job: Job, ranks: Ranks, model: Any, micro_batches: list[MicroBatch], phase: str | None
) -> dict[str, float]:
    """The metrics as an update logs them, without the losses."""
    ready = [prepared(job, ranks, model, micro) for micro in micro_batches]
    with lone_values_allowed(model):
        passes = (forward_pass(job, ranks, model, micro, phase) for micro in ready)
        outputs = [{name: out.detach() for name, out in one.items()} for one in passes]
    means = _means(outputs, _counts(model, ready))
    return {name: value for name, value in means.items() if not name.startswith("loss")}


def _means(outputs: list[dict[str, Tensor]], counts: dict[str, float]) -> dict[str, Any]:
    means: dict[str, float] = defaultdict(float)
    for name, out in (item for one in outputs for item in one.items() if item[1].ndim == 0):
        means[name] += float(out) / (counts[name] or math.nan)
    losses = [value for name, value in means.items() if name.startswith("loss") and counts[name]]
    return means | {"loss_main": means["loss"], "loss": sum(losses) if losses else math.nan}


def join_rows(outputs: list[dict], micro_batches: Sequence[MicroBatch] = ()) -> dict[str, Any]:
    """In the order of the batch that the `micro_batches` were cut from. They may be only some."""
    joined: dict[str, Any] = {}
    for name in dict.fromkeys(name for one in outputs for name, out in one.items() if out.ndim):
        parts = [one[name] for one in outputs if name in one]
        if isinstance(parts[0], list):
            joined[name] = Items(item for part in parts for item in part)
            continue
        is_id = parts[0].dtype in (torch.long, torch.int, torch.short, torch.int8)
        for axis in range(1, parts[0].ndim):
            longest, later = max(part.shape[axis] for part in parts), parts[0].ndim - 1 - axis
            fill = -100 if is_id and "mask" not in name else 0
            ends = ([0] * (2 * later + 1) + [longest - part.shape[axis]] for part in parts)
            parts = [F.pad(part, end, value=fill) for part, end in zip(parts, ends, strict=True)]
        joined[name] = torch.cat(parts)
    places = [place for micro in micro_batches for place in micro.places]
    for name, rows in joined.items():
        if places and len(rows) == len(places):  # the trainer refuses any other
            unsorted = [rows[places.index(place)] for place in sorted(places)]
            joined[name] = Items(unsorted) if isinstance(rows, list) else torch.stack(unsorted)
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
