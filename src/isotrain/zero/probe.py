"""Try an optimizer on a tiny problem, to learn whether its steps survive sharding."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_SHAPES = [(8, 6), (4, 10), (6,)]
_STEPS = 12  # some optimizers adapt only after a few


class Traits(NamedTuple):
    couples_tensors: bool = False  # one tensor's step depends on the others, as in Prodigy
    draws_noise: bool = False


def splitting_obstacle(
    factory: Callable[[list[dict]], Any],
    groups: Sequence[dict],
    device: torch.device | str,
    closures: bool = False,
    allow_noise: bool = False,
) -> str | None:
    """What keeps an optimizer from being sharded, as words that follow its name."""
    try:
        traits = probe(factory, groups, device, closures)
    except Exception as error:
        return f"fails a trial on small tensors ({error!r:.100}), so its steps might differ"
    if traits.couples_tensors:
        return "takes other steps on a part of the parameters than on all"
    if traits.draws_noise and not allow_noise:
        return "draws random numbers, which would follow the layout"
    return None


def probe(
    factory: Callable[[list[dict]], Any],
    groups: Sequence[dict],
    device: torch.device | str,
    closures: bool = False,
) -> Traits:
    """`groups` give the options. Raises what the optimizer raises. torch's generators stay."""
    options = [{k: v for k, v in g.items() if k not in ("params", "param_names")} for g in groups]
    device = torch.device(device)

    def train(which: Sequence[int], seed: int = 0, others_factor: float = 1.0) -> list[Tensor]:
        """How far each group's first tensor moves. `which` picks the shapes in a group."""
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        starts = [_start(_SHAPES[index], group).to(device) for group in options for index in which]
        params = [nn.Parameter(start.clone()) for start in starts]
        size = len(which)
        optimizer = factory(
            [
                {**group, "params": params[n * size : (n + 1) * size]}
                for n, group in enumerate(options)
            ]
        )
        if callable(getattr(optimizer, "train", None)):
            optimizer.train()

        def backward(step: int) -> Tensor:
            for p, index in zip(params, [*which] * len(options), strict=True):
                # The others' gradients swing, or a ratio of sums would be the same for each tensor.
                factor = 3.0**index * math.cos(index * step) * others_factor if index else 1
                p.grad = (p.detach() + 1) * factor
            return torch.ones((), device=device)

        for step in range(_STEPS):
            backward(step)
            optimizer.step(*[partial(backward, step)] * (closures and takes_closure(optimizer)))
        return [p.detach() - start for p, start in zip(params, starts, strict=True)][::size]

    everything = range(len(_SHAPES))
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        whole = train(everything)
        if _differ(whole, train(everything, seed=1)):
            # A part would draw other numbers, so the other tensors' gradients change instead.
            return Traits(_differ(whole, train(everything, others_factor=-5.0)), draws_noise=True)
        return Traits(couples_tensors=_differ(whole, train([0])))


def takes_closure(optimizer: Any) -> bool:
    """A wrapper's `step(*args)` does too."""
    parameters = inspect.signature(optimizer.step).parameters.values()
    return any(p.name == "closure" or p.kind is p.VAR_POSITIONAL for p in parameters)


def _start(shape: tuple[int, ...], group: dict) -> Tensor:
    """Small, so that the first tiny steps of an adaptive optimizer are not lost to rounding."""
    values = 1e-3 * torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return values.flatten() if group.get("kind") == "vector" else values


def _differ(ones: list[Tensor], others: list[Tensor]) -> bool:
    return any((a - b).norm() > 1e-4 * a.norm() for a, b in zip(ones, others, strict=True))
