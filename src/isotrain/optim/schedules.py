"""Learning-rate schedules, written in updates. Each scales every group's own peak rate.

Below, `done` is the number of updates before the one whose rate is asked for. Warm-up starts above
zero and reaches the peak at update `warmup_steps`. `min_lr_ratio` is the floor of what follows.
"""

import math
from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from isotrain.errors import UserError


def constant(optimizer: Optimizer, warmup_steps: int = 0, min_lr_ratio: float = 0.0) -> LambdaLR:
    return _schedule(optimizer, warmup_steps, min_lr_ratio, lambda done: 1.0)


def cosine(
    optimizer: Optimizer, total_steps: int, warmup_steps: int = 0, min_lr_ratio: float = 0.1
) -> LambdaLR:
    return cosine_restarts(optimizer, total_steps, warmup_steps, min_lr_ratio, cycles=1)


def cosine_restarts(
    optimizer: Optimizer,
    total_steps: int,
    warmup_steps: int = 0,
    min_lr_ratio: float = 0.1,
    cycles: int = 3,
) -> LambdaLR:
    _check("cycles", cycles, 1)
    length = total_steps - warmup_steps

    def height(done: int) -> float:
        if done >= total_steps:
            return 0.0
        return _half_cosine((done - warmup_steps) * cycles % length / length)

    return _schedule(optimizer, warmup_steps, min_lr_ratio, height)


def linear(
    optimizer: Optimizer, total_steps: int, warmup_steps: int = 0, min_lr_ratio: float = 0.0
) -> LambdaLR:
    return polynomial(optimizer, total_steps, warmup_steps, min_lr_ratio, power=1.0)


def polynomial(
    optimizer: Optimizer,
    total_steps: int,
    warmup_steps: int = 0,
    min_lr_ratio: float = 0.0,
    power: float = 2.0,
) -> LambdaLR:
    _check("power", power, 0)

    def height(done: int) -> float:
        return (max(total_steps - done, 0) / max(total_steps - warmup_steps, 1)) ** power

    return _schedule(optimizer, warmup_steps, min_lr_ratio, height)


def wsd(
    optimizer: Optimizer,
    total_steps: int,
    warmup_steps: int = 0,
    min_lr_ratio: float = 0.0,
    decay_ratio: float = 0.2,
    decay_steps: int | None = None,
) -> LambdaLR:
    """Warm-up, a stable stretch at the peak, and a linear decay over the last updates."""
    _check("decay_ratio", decay_ratio, 0, 1)
    wanted = round(decay_ratio * total_steps) if decay_steps is None else decay_steps
    _check("decay_steps", wanted, 0)
    decay = min(wanted, total_steps - max(warmup_steps, 1))

    def height(done: int) -> float:
        return min(max(total_steps - done, 0) / (decay + 1), 1.0)

    return _schedule(optimizer, warmup_steps, min_lr_ratio, height)


def inverse_sqrt(
    optimizer: Optimizer,
    warmup_steps: int = 0,
    min_lr_ratio: float = 0.0,
    timescale: int | None = None,
) -> LambdaLR:
    """The rate has halved three timescales after warm-up. By default one is as long as warm-up."""
    scale = max(warmup_steps, 1) if timescale is None else timescale
    _check("timescale", scale, 1)

    def height(done: int) -> float:
        return math.sqrt(scale / (scale + done + 1 - max(warmup_steps, 1)))

    return _schedule(optimizer, warmup_steps, min_lr_ratio, height)


class OneCycle(LambdaLR):
    """The curves of torch's OneCycleLR, for a run of any length and an optimizer of any kind.

    Momentum falls while the rate rises, and comes back as it falls. An optimizer without momentum,
    or with a momentum of zero, is left so.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        warmup_steps: int,
        min_lr_ratio: float = 4e-6,
        start_lr_ratio: float = 0.04,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
    ) -> None:
        _check("min_lr_ratio", min_lr_ratio, 0, 1)
        _check("start_lr_ratio", start_lr_ratio, 1e-9, 1)
        _check("max_momentum", max_momentum, 1e-9, 1 - 1e-9)
        _check("base_momentum", base_momentum, 1e-9, max_momentum)
        self.peak, self.last = max(warmup_steps, 1) - 1, total_steps - 1
        self.base_momentum, self.max_momentum = base_momentum, max_momentum

        def factor(done: int) -> float:
            low = start_lr_ratio if done < self.peak else min_lr_ratio
            return low + (1 - low) * self._height(done)

        super().__init__(optimizer, factor)

    def _height(self, done: int) -> float:
        span = self.peak if done < self.peak else max(self.last - self.peak, 1)
        return _half_cosine(min(abs(done - self.peak) / span, 1.0))

    def step(self, epoch: int | None = None) -> None:
        super().step(epoch)
        swing = self.max_momentum - self.base_momentum
        momentum = self.max_momentum - swing * self._height(self.last_epoch)
        for group in self.optimizer.param_groups:
            if group.get("momentum"):
                group["momentum"] = momentum
            elif "betas" in group and group["betas"][0]:
                group["betas"] = (momentum, *group["betas"][1:])


class Plateau(LambdaLR):
    """A warm-up, then the rule of torch's ReduceLROnPlateau, with state that a resume restores."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int = 0,
        min_lr_ratio: float = 0.0,
        factor: float = 0.5,
        patience: int = 2,
        threshold: float = 1e-4,
        cooldown: int = 0,
    ) -> None:
        _check("factor", factor, 1e-9, 1 - 1e-9)
        _check("threshold", threshold, 0, 1)
        _check("patience", patience, 0)
        _check("cooldown", cooldown, 0)
        self.warmup_steps, self.factor, self.patience = warmup_steps, factor, patience
        self.threshold, self.cooldown = threshold, cooldown
        self.progress = {"best": math.inf, "waited": 0, "cooling": 0, "scale": 1.0}

        def height(done: int) -> float:
            warm = min((done + 1) / max(warmup_steps, 1), 1.0)
            return warm * max(self.progress["scale"], min_lr_ratio)

        super().__init__(optimizer, height)

    def observe(self, loss: float) -> None:
        """Take an evaluation's result, where less is better. A cut holds from the next update."""
        if self.last_epoch < self.warmup_steps:
            return
        now = self.progress
        margin = self.threshold * abs(now["best"]) if math.isfinite(now["best"]) else 0
        if loss < now["best"] - margin:
            now.update(best=loss, waited=0)
        else:
            now["waited"] += 1
        if now["cooling"]:
            now.update(cooling=now["cooling"] - 1, waited=0)
        if now["waited"] > self.patience:
            now.update(scale=now["scale"] * self.factor, cooling=self.cooldown, waited=0)
            for group, peak, height in zip(
                self.optimizer.param_groups, self.base_lrs, self.lr_lambdas, strict=True
            ):
                group["lr"] = peak * height(self.last_epoch)


def _schedule(
    optimizer: Optimizer, warmup_steps: int, floor: float, height: Callable[[int], float]
) -> LambdaLR:
    """A linear warm-up, then `height`, which is 1 at the peak and 0 at the floor."""
    _check("warmup_steps", warmup_steps, 0)
    _check("min_lr_ratio", floor, 0, 1)

    def factor(done: int) -> float:
        if done < warmup_steps:
            return (done + 1) / warmup_steps
        return floor + (1 - floor) * height(done)

    return LambdaLR(optimizer, factor)


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _check(name: str, value: float, low: float, high: float = math.inf) -> None:
    if not low <= value <= high:
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise UserError(f"scheduler.{name} must be {bounds}, not {value}.")
