"""The reference: one process, an ordinary optimizer, and none of the trainer's machinery."""

import copy
import functools
import json
import math
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from isotrain import build
from isotrain.checkpoint.weights import plain_state
from isotrain.commands.verify.compare import Differences, tolerances
from isotrain.commands.verify.plain_passes import (
    copy_buffers,
    forward_pass,
    gradient,
    join_rows,
    lone_values_allowed,
    prepared,
    scalar_means,
    set_buffers,
    validate,
)
from isotrain.commands.verify.sample import batch_of, saved_buffers, steps_to_try
from isotrain.errors import RunFailed
from isotrain.launch.ranks import Ranks
from isotrain.optim.checks import is_schedule_free
from isotrain.runs.job import Job
from isotrain.runs.weights import load_initial
from isotrain.training.batches import MicroBatch
from isotrain.training.buffers import other_buffers, same_values
from isotrain.training.contract import hook
from isotrain.training.passes import mode_setter
from isotrain.training.seeds import reseed
from isotrain.zero import store
from isotrain.zero.torch_internals import BatchNorm

REPLAY_SECONDS = 1.0  # for calling `on_update` at the updates that are not tried


def run_plain(job: Job, ranks: Ranks, folder: Path, updates: int, recut: bool) -> Differences | str:
    """Leave the state before each update and the outcome of it in `folder`.

    Returns what another micro-batch size does to the first update, or why that was not tried.
    """
    config = job.config
    model: Any = build.model(config, job.injected_kwargs).to(ranks.device)
    optimizer = build.optimizer_factory(config)(build.groups(config, model))
    if is_schedule_free(optimizer):
        optimizer.train()
    named = dict(model.named_parameters())
    state = plain_state(model, optimizer)
    if config.init_from:
        load_initial(config, job.init_from, state)
    scheduler = build.scheduler(config, optimizer)
    training_mode = mode_setter(model)
    training_mode()
    recut_result: Differences | str = "not tried, as asked"

    def call(name: str, step: int, *arguments: Any) -> None:
        if method := hook(model, name):
            reseed(name, config.seed, step, device=ranks.device)
            method(step, *arguments)

    def weights(moment: str) -> dict[str, Tensor]:
        return {f"{moment}/{name}": p.detach().flatten().clone() for name, p in named.items()}

    steps = steps_to_try(updates, config.trainer.max_steps)
    done, replayed, seconds_left = 0, 0, REPLAY_SECONDS
    for step in steps:
        for skipped in range(done + 1, step):
            if seconds_left > 0:  # so that a change at one exact update is seen too
                began, replayed = time.monotonic(), skipped
                call("on_update", skipped)
                seconds_left -= time.monotonic() - began
            scheduler.step()
        store.save(folder / f"before-{step}", state, {"step": step - 1})
        before = {name: p.detach().clone() for name, p in named.items()}
        if done and step == steps[-1]:
            save_file(validate(job, ranks, model.eval(), step - 1), folder / "validation")
            training_mode()
        call("on_update", step)
        phases: list[Any] = [*config.trainer.phases] or [None]
        for phase in phases if step == 1 and recut else ():
            if not getattr(recut_result, "fault", None):
                recut_result = _recut(job, ranks, model, phase)
                training_mode()

        outcome, rows = _step_phases(job, ranks, model, optimizer, step)
        scheduler.step()
        if hook(model, "after_update"):
            outcome |= weights("stepped")
            with torch.no_grad():
                call("after_update", step, rows)
        moved = [p.detach() - before[name] for name, p in named.items() if p.requires_grad]
        outcome |= weights("after") | {"moved": _rms(moved)}
        outcome |= {f"buffer/{name}": values for name, values in saved_buffers(model).items()}
        save_file(outcome, folder / f"outcome-{step}")
        done = step
    (folder / "replayed.json").write_text(json.dumps(replayed))
    return recut_result


def _step_phases(
    job: Job, ranks: Ranks, model: Any, optimizer: Any, step: int
) -> tuple[dict, dict]:
    """An update's passes and steps. Returns what a layout must match, and the joined rows."""
    config, trainer = job.config, job.config.trainer
    batch = [prepared(job, ranks, model, micro) for micro in batch_of(job, ranks, step)]
    masks: dict[str, Tensor] = {}
    joined: dict[str, Tensor] = {}
    losses, norms, scales = [], [], []
    phases: list[Any] = [*trainer.phases] or [None]
    for phase in phases:
        repeats = []
        for number in range(phase.repeat if phase else 1):
            turn = (phase.name, number) if phase else ()
            micro_batches, start = [micro.for_turn(*turn) for micro in batch], copy_buffers(model)
            rows: list[dict[str, Tensor]] = []
            repeats.append(gradient(job, ranks, model, micro_batches, rows, phase))
            _check_written_buffers(job, ranks, model, micro_batches[0], start, *turn[:1])
            found = _significant_gradient_masks(
                dict(model.named_parameters()), tolerances(config).noise
            )
            masks |= {name: mask & masks.get(name, mask) for name, mask in found.items()}
            norm, limit = repeats[-1]["grad_norm"], trainer.clip_grad_norm or math.inf
            nn.utils.clip_grads_with_norm_(model.parameters(), limit, norm, foreach=False)
            reseed("optimizer", config.seed, step, *turn, device=ranks.device)
            (optimizer.optimizers[phase.name] if phase else optimizer).step()
            joined |= join_rows(rows, micro_batches) if hook(model, "after_update") else {}
        losses.append(statistics.fmean(float(one["loss"]) for one in repeats))
        norms.append(statistics.fmean(float(one["grad_norm"]) for one in repeats))
        scales += [float(one["scale"]) for one in repeats]
    # Opposed losses may add up to nearly 0, so a difference is measured against their sizes.
    values = {"loss": sum(losses), "loss_size": sum(map(abs, losses)), "scale": min(scales)}
    values["grad_norm"] = math.hypot(*norms)
    return masks | {n: torch.tensor(x, dtype=torch.float64) for n, x in values.items()}, joined


def _check_written_buffers(
    job: Job,
    ranks: Ranks,
    model: Any,
    micro: MicroBatch,
    start: dict[str, Tensor],
    phase: str | None = None,
) -> None:
    """Does the loss change when one buffer alone has the values that the passes gave it?"""
    end = copy_buffers(model)
    candidates = start.keys() & end.keys() & other_buffers(model).keys()
    written = [
        name for name in end if name in candidates and not same_values(start[name], end[name])
    ]

    def losses(values: dict[str, Tensor]) -> list[Any]:
        set_buffers(model, values)
        with lone_values_allowed(model):
            outputs = forward_pass(job, ranks, model, micro, phase)
        coupled = hook(model, "batch_loss")
        return [
            t.tolist() for n, t in outputs.items() if n.startswith("loss") or (coupled and t.ndim)
        ]

    # If even a repeat differs, the layouts will show it.
    if written and (unchanged := losses(start)) == losses(start):
        for name in written:
            if losses(start | {name: end[name]}) != unchanged:
                raise RunFailed(
                    f"The layout changes this experiment. A forward pass writes the buffer {name}, "
                    "and the loss reads it, so a micro-batch sees what earlier ones on its rank "
                    "wrote. Write it in after_update(step, outputs): see docs/models.md."
                )
    set_buffers(model, end)


def _significant_gradient_masks(named: dict[str, nn.Parameter], noise: float) -> dict[str, Tensor]:
    """Which weights to compare: Adam makes a full step out of a gradient that is only rounding."""
    gradients = {name: p.grad.to_dense() for name, p in named.items() if p.grad is not None}
    floor = noise * _rms(list(gradients.values()))
    return {f"significant/{name}": (g.abs() > floor).flatten() for name, g in gradients.items()}


def _rms(tensors: list[Tensor]) -> Tensor:
    return nn.utils.get_total_norm(tensors) / math.sqrt(sum(t.numel() for t in tensors))


def _recut(job: Job, ranks: Ranks, model: Any, phase: Any) -> Differences | str:
    """Cut the first batch in two ways, and compare the gradients."""
    other = copy.deepcopy(job.config)
    size = min(other.trainer.micro_batch_size, other.trainer.batch_size, len(job.data.train))
    other.trainer.micro_batch_size = math.ceil(size / 2) if size > 1 else 2
    cuts = [next(build.batches(c, job.data, ranks, range(1))) for c in (job.config, other)]

    gradient_of = functools.partial(gradient, job, ranks, model, phase=phase)

    def draws() -> bool:
        reseeded = [[micro._replace(seed=seed) for micro in cuts[0][:1]] for seed in (0, 1)]
        first, second = (gradient_of(cut)["loss"] for cut in reseeded)
        return bool(first != second)

    buffers = copy_buffers(model)
    # Dropout and batch statistics follow the micro-batch by design, so they are switched off.
    if draws() or any(isinstance(m, BatchNorm) for m in model.modules()):
        model.eval()
    result: Differences | str = "not tried: the model draws random numbers even in eval mode"
    if not draws():
        expected = gradient_of(cuts[0])
        gradients = {
            n: p.grad.to_dense() for n, p in model.named_parameters() if p.grad is not None
        }
        found = gradient_of(cuts[1])
        typical = _rms(list(gradients.values()))
        gaps = {
            name: float(_rms([p.grad.to_dense() - gradients[name]]) / typical)
            for name, p in model.named_parameters()
            if name in gradients and p.grad is not None and p.numel()
        }
        result = Differences()
        result.add(1, expected, found["loss"], found["grad_norm"], gaps, tolerances(job.config))
        one, two = (scalar_means(job, ranks, model, cut, phase and phase.name) for cut in cuts)
        for name, value in one.items():
            # Far more than the few answers that rounding can turn.
            if abs(two.get(name, value) - value) > 0.2 * abs(value) + 1e-6:
                result.fault = result.fault or f"{name} is {two[name]:.9g} for {value:.9g}"
    set_buffers(model, buffers)
    return result
