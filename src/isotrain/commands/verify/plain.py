"""The reference: one process, an ordinary optimizer, and none of the trainer's machinery."""

import copy
import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from isotrain import build, checkpoint
from isotrain.checkpoint.weights import plain_state
from isotrain.commands.verify.compare import Differences, tolerances
from isotrain.errors import RunFailed
from isotrain.launch.ranks import Ranks
from isotrain.runs.job import Job
from isotrain.training import contract
from isotrain.training.batches import MicroBatch
from isotrain.training.contract import check_outputs, hook
from isotrain.training.passes import mode_setter
from isotrain.training.precision import LossScaler, autocast
from isotrain.training.seeds import reseed
from isotrain.zero import store
from isotrain.zero.torch_internals import BatchNorm


def run_plain(job: Job, ranks: Ranks, folder: Path, updates: int, recut: bool) -> Differences | str:
    """Leave the state before each update and the outcome of it in `folder`.

    Returns what another micro-batch size does to the first update, or why that was not tried.
    """
    config = job.config
    model: Any = build.model(config, job.data.info).to(ranks.device)
    model.register_forward_hook(check_outputs)
    optimizer = build.optimizer_factory(config)(build.groups(config, model))
    named = dict(model.named_parameters())
    state = plain_state(model, optimizer)
    if config.init_from:
        checkpoint.load_weights(Path(config.init_from), state)
    scheduler = build.scheduler(config, optimizer)
    training_mode = mode_setter(model)
    training_mode()
    recut_result: Differences | str = "not tried, as asked"

    for step, micro_batches in enumerate(build.batches(config, job.data, ranks, range(updates)), 1):
        store.save(folder / f"before-{step}", state, {"step": step - 1})
        if on_update := hook(model, "on_update"):
            reseed("on_update", config.seed, step, device=ranks.device)
            on_update(step)
        if step == 1 and recut:
            recut_result = _recut(job, ranks, model)
            training_mode()
        before = {name: p.detach().clone() for name, p in named.items()}
        outcome = _gradient(job, ranks, model, micro_batches)
        outcome |= _telling(named, tolerances(config).noise)
        nn.utils.clip_grad_norm_(model.parameters(), config.trainer.clip_grad_norm or math.inf)
        reseed("optimizer", config.seed, step, device=ranks.device)
        optimizer.step()
        scheduler.step()
        outcome["moved"] = _rms(
            [p.detach() - before[name] for name, p in named.items() if p.requires_grad]
        )
        outcome |= {f"after/{name}": p.detach().flatten().clone() for name, p in named.items()}
        save_file(outcome, folder / f"outcome-{step}")
    return recut_result


def _gradient(job: Job, ranks: Ranks, model: Any, micro_batches: list[MicroBatch]) -> dict:
    precision = job.config.precision
    counts: Any = Counter()
    for micro in micro_batches:
        counts.update({name: float(n) for name, n in contract.counts(model, micro.batch).items()})
    samples = sum(micro.samples for micro in micro_batches)
    scale = LossScaler.for_precision(precision).scale
    while scale >= 1:
        model.zero_grad()
        total = 0.0
        for micro in micro_batches:
            reseed(micro.seed, device=ranks.device)
            named = model.named_parameters() if precision == "bf16_weights" else ()
            halves = {name: p.bfloat16() for name, p in named if p.dtype == torch.float32}
            with autocast(precision, ranks.device):
                outputs = torch.func.functional_call(model, halves, (micro.on(ranks.device),))
            terms = {name: out for name, out in outputs.items() if name.startswith("loss")}
            loss: Any = sum(t.float() / (counts.get(n, samples) or 1) for n, t in terms.items())
            (loss * scale).backward()
            total += loss.item()
        gradients = [p.grad.div_(scale) for p in model.parameters() if p.grad is not None]
        if (norm := nn.utils.get_total_norm(gradients)).isfinite():
            # A step down, so that a layout's other order of summation does not overflow either.
            values = {"loss": total, "grad_norm": float(norm), "scale": max(1.0, scale / 8)}
            return {name: torch.tensor(v, dtype=torch.float64) for name, v in values.items()}
        scale /= 2
    raise RunFailed("The gradient is not finite in plain PyTorch.")


def _telling(named: dict[str, nn.Parameter], noise: float) -> dict[str, Tensor]:
    """Which weights to compare: Adam makes a full step out of a gradient that is only rounding."""
    gradients = {name: p.grad for name, p in named.items() if p.grad is not None}
    floor = noise * _rms(list(gradients.values()))
    return {f"telling/{name}": (g.abs() > floor).flatten() for name, g in gradients.items()}


def _rms(tensors: list[Tensor]) -> Tensor:
    return nn.utils.get_total_norm(tensors) / math.sqrt(sum(t.numel() for t in tensors))


def _recut(job: Job, ranks: Ranks, model: Any) -> Differences | str:
    """Cut the first batch in two ways, and compare the gradients."""
    other = copy.deepcopy(job.config)
    size = min(other.trainer.micro_batch_size, other.trainer.batch_size, len(job.data.train))
    other.trainer.micro_batch_size = math.ceil(size / 2) if size > 1 else 2
    cuts = [next(build.batches(c, job.data, ranks, range(1))) for c in (job.config, other)]

    def draws() -> bool:
        reseeded = [[micro._replace(seed=seed) for micro in cuts[0][:1]] for seed in (0, 1)]
        first, second = (_gradient(job, ranks, model, cut)["loss"] for cut in reseeded)
        return bool(first != second)

    buffers = copy.deepcopy(dict(model.named_buffers()))
    # Dropout and batch statistics follow the micro-batch by design, so they are switched off.
    if draws() or any(isinstance(m, BatchNorm) for m in model.modules()):
        model.eval()
    result: Differences | str = "not tried: the model draws random numbers even in eval mode"
    if not draws():
        expected = _gradient(job, ranks, model, cuts[0])
        gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
        found = _gradient(job, ranks, model, cuts[1])
        typical = _rms(list(gradients.values()))
        gaps = {
            name: float(_rms([p.grad - gradients[name]]) / typical)
            for name, p in model.named_parameters()
            if name in gradients and p.grad is not None and p.numel()
        }
        result = Differences()
        result.add(1, expected, found["loss"], found["grad_norm"], gaps, tolerances(job.config))
    for name, buffer in model.named_buffers():
        buffer.copy_(buffers.get(name, buffer))
    return result
