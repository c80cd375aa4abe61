"""Whether an optimizer can be used, and whether the ranks may share it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from isotrain.errors import UserError
from isotrain.zero.inner import needs_closure
from isotrain.zero.probe import splitting_obstacle


def is_schedule_free(optimizer: Any) -> bool:
    return all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))


def check_optimizer(factory: functools.partial, in_phase: bool, own_loop: bool) -> None:
    """What can be told before there is a model."""
    name = factory.func.__name__
    if needs_closure(factory.func) and not own_loop:
        raise UserError(
            f"{name} re-evaluates a closure. Choose another optimizer, or pass one to "
            "trainer.step in a loop of your own."
        )
    if in_phase and is_schedule_free(factory.func):
        raise UserError(f"trainer.phases cannot use {name}, which is schedule-free.")
    if factory.func.__module__.startswith("torch.optim"):
        try:  # these judge their values in the constructor, and are cheap to try
            factory([nn.Parameter(torch.zeros(2, 2))])
        except (ValueError, RuntimeError) as error:
            raise UserError(f"torch.optim.{name}: {error}") from None


def splitting_refusal(
    factory: functools.partial, groups: Sequence[dict], device: torch.device | str
) -> str | None:
    """Why several ranks cannot each step a part of the parameters. It follows a strategy's name."""
    name = factory.func.__name__
    if needs_closure(factory.func):
        return f"splits the gradient among the ranks, and {name} needs it whole. Use sharding=ddp"
    if obstacle := splitting_obstacle(factory, groups, device):
        return f"splits the parameters among the ranks, and {name} {obstacle}. Use sharding=ddp"
    return None
