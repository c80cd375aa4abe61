"""Repeat the plain run's updates on a layout, and measure how far they land from it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from isotrain import build, checkpoint
from isotrain.config import Config
from isotrain.launch import console
from isotrain.launch.ranks import Ranks
from isotrain.runs.job import Job
from isotrain.training.update import update
from isotrain.zero import Shard, is_elementwise


class Tolerances(NamedTuple):
    loss: float  # relative
    grad_norm: float  # relative
    weights: float  # root mean square over one parameter, as a share of that of the whole update
    noise: float  # a gradient below this share of the typical one is taken for rounding


def tolerances(config: Config) -> Tolerances:
    if config.precision != "fp32":
        return Tolerances(5e-3, 2e-2, 0.2, 0.1)
    # Muon orthogonalises in bf16, and quantised state rounds to the next of 256 levels.
    exact = is_elementwise(build.optimizer_factory(config).func)
    return Tolerances(1e-5, 1e-4, 1e-3 if exact else 0.1, 1e-3)


@dataclass
class Differences:
    """The largest so far, and the first that was beyond its tolerance."""

    loss: float = 0.0
    grad_norm: float = 0.0
    weights: float = 0.0
    fault: str | None = None

    def add(
        self,
        step: int,
        expected: dict[str, Tensor],
        loss: float,
        grad_norm: float,
        weights: dict[str, float],
        limits: Tolerances,
    ) -> None:
        faults = []
        for name, found in (("loss", float(loss)), ("grad_norm", float(grad_norm))):
            wanted = float(expected[name])
            gap = abs(found - wanted) / (abs(wanted) or 1)
            setattr(self, name, max(gap, getattr(self, name)))
            if not gap <= getattr(limits, name):
                faults.append(f"{name} is {found:.6g} for {wanted:.6g}")
        self.weights = max([self.weights, *weights.values()])
        if differing := [name for name, gap in weights.items() if not gap <= limits.weights]:
            faults.append(f"the first parameter that differs is {differing[0]}")
        if faults and self.fault is None:
            self.fault = f"at update {step} " + "; ".join(faults)


def repeat_updates(job: Job, ranks: Ranks, folder: Path, updates: int) -> Differences:
    console.setup(speaks=False)
    config, differences = job.config, Differences()
    state = build.train_state(config, job.data.info, ranks)
    sharded = state.sharded
    order = [name for name, _ in sharded.model.named_parameters()]
    for step, micro_batches in enumerate(build.batches(config, job.data, ranks, range(updates)), 1):
        if step > 1 or config.init_from:  # the first also shows that the layout starts alike
            checkpoint.load(folder / f"before-{step}", sharded.state(), ranks.group)
            sharded.refresh()
        expected = load_file(folder / f"outcome-{step}")  # mapped, and read only where used
        state.scaler.scale = float(expected["scale"])
        outcome = update(state, step, micro_batches)

        copies = {True: ranks.size, False: 1}
        gaps = {s.name: _squared_gap(s, expected) / copies[s.replicated] for s in sharded.shards}
        squares = ranks.sum(gaps)
        moved = float(expected["moved"]) or 1.0
        weights = {name: math.sqrt(squares.get(name, 0.0)) / moved for name in order}
        loss, norm = outcome.metrics["loss"], outcome.grad_norm
        differences.add(step, expected, loss, norm, weights, tolerances(config))
    return differences


def _squared_gap(shard: Shard, expected: dict[str, Any]) -> float:
    """This shard's part of the mean squared difference over its parameter."""
    held = slice(shard.offset, shard.offset + shard.values.numel())
    wanted = expected[f"after/{shard.name}"][held]
    gap = (shard.values.detach().flatten().cpu() - wanted).abs().float()
    if shard.values.is_floating_point():
        # At a small rate, one rounding of the weight itself is a large share of its update.
        gap = (gap - torch.finfo(shard.values.dtype).eps * wanted.abs()).clamp(min=0)
    if (telling := expected.get(f"telling/{shard.name}")) is not None:
        gap = gap[telling[held]]
    return float(gap.square().sum()) / max(1, math.prod(shard.shape))
