"""How far a layout lands from the reference, and how far it may."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isotrain import build
from isotrain.config import Config
from isotrain.training.buffers import same_values
from isotrain.zero import Shard, is_elementwise


class Tolerances(NamedTuple):
    loss: float  # relative
    grad_norm: float  # relative
    weights: float  # root mean square over one parameter, as a share of that of the whole update
    noise: float  # a gradient below this share of the typical one is taken for rounding


AFTER_RESUME = "after a save and resume"
EQUAL = Tolerances(0, 0, 0, 0)


def tolerances(config: Config) -> Tolerances:
    if config.precision != "fp32" or (config.tf32 and config.device == "cuda"):
        return Tolerances(config.loss_tolerance, 2e-2, 0.2, 0.1)
    # Muon orthogonalises in bf16, and quantised state rounds to the next of 256 levels.
    elementwise = is_elementwise(build.optimizer_factory(config).func)
    return Tolerances(config.loss_tolerance, 1e-4, 1e-3 if elementwise else 0.1, 1e-3)


@dataclass
class Differences:
    """The largest so far, and the first that was beyond its tolerance."""

    loss: float = 0.0
    grad_norm: float = 0.0
    weights: float = 0.0
    fault: str | None = None
    buffers: float | None = None  # None where nothing was compared
    validation: float | None = None
    resumed: float | None = None  # the largest of all after a save and resume

    def add(
        self,
        step: int,
        expected: dict[str, Any],
        loss: float,
        grad_norm: float,
        weights: dict[str, float],
        limits: Tolerances,
    ) -> None:
        faults = []
        for name, found in (("loss", float(loss)), ("grad_norm", float(grad_norm))):
            wanted = float(expected[name])
            gap = _relative(found, wanted, float(expected.get(f"{name}_size", wanted)))
            setattr(self, name, max(gap, getattr(self, name)))
            if not gap <= getattr(limits, name):
                faults.append(f"{name} is {found:.9g} for {wanted:.9g}")
        self.weights = max([self.weights, *weights.values()])
        if differing := [name for name, gap in weights.items() if not gap <= limits.weights]:
            faults.append(f"the first parameter that differs is {differing[0]}")
        if faults:
            self.fault = self.fault or f"at update {step} " + "; ".join(faults)

    def add_buffers(self, step: int, gaps: dict[str, float], limits: Tolerances) -> None:
        self.buffers = max([self.buffers or 0.0, *gaps.values()]) if gaps else self.buffers
        for name in (name for name, gap in gaps.items() if not gap <= limits.grad_norm):
            self.fault = self.fault or f"at update {step} the buffer {name} differs"

    def add_validation(
        self, expected: dict[str, Any], found: dict[str, float], limits: Tolerances
    ) -> None:
        for name, value in found.items():
            gap = _relative(value, wanted := float(expected.get(name, math.inf)))
            self.validation = max(self.validation or 0.0, gap)
            if not gap <= limits.loss:
                self.fault = self.fault or f"{name} is {value:.9g} for {wanted:.9g}"

    def add_resumed(self, again: "Differences") -> None:
        self.resumed = max(again.loss, again.grad_norm, again.weights, again.buffers or 0.0)
        if again.fault:
            self.fault = self.fault or f"{AFTER_RESUME}, {again.fault}"


def _relative(found: float, wanted: float, size: float | None = None) -> float:
    same = found == wanted or (math.isnan(found) and math.isnan(wanted))
    return 0.0 if same else abs(found - wanted) / (abs(size or wanted) or 1)


def squared_gap(shard: Shard, expected: dict[str, Any], moment: str, strict: bool) -> float:
    """This shard's part of the mean squared difference over its parameter."""
    held = slice(shard.offset, shard.offset + shard.values.numel())
    wanted = expected[f"{moment}/{shard.name}"][held]
    gap = (shard.values.detach().flatten().cpu() - wanted).abs().double()
    if shard.values.is_floating_point() and not strict:
        # At a small rate, one rounding of the weight itself is a large share of its update.
        gap = (gap - torch.finfo(shard.values.dtype).eps * wanted.abs()).clamp(min=0)
    if (mask := expected.get(f"significant/{shard.name}")) is not None and not strict:
        gap = gap[mask[held]]
    return float(gap.square().sum()) / max(1, math.prod(shard.shape))


def buffer_gap(found: Tensor, wanted: Tensor) -> float:
    if same_values(found, wanted):
        return 0.0
    if found.shape != wanted.shape or not (found.is_floating_point() or found.is_complex()):
        return 1.0
    # A mean that is zero but for rounding has no size of its own to compare with.
    floor = 1e-2 * math.sqrt(wanted.numel())
    return float((found - wanted).abs().double().norm() / (wanted.abs().double().norm() + floor))
