"""What the loop may ask of a strategy."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isotrain.checkpoint import State
from isotrain.zero import Shard


class Sharding(ABC):
    model: Any  # the user's own module, with its own names and methods
    forward: nn.Module  # what to call for a training pass
    optimizer: Optimizer  # what to step and to schedule
    inner: Optimizer  # the plain optimizer, whose state is keyed by `Shard.values`
    shards: list[Shard]  # what this rank owns

    @staticmethod
    def check_optimizer(optimizer_class: Any) -> None:
        """Refuse an optimizer whose result this strategy would change."""

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager:
        """Wraps one micro-batch. By the end of the `last`, gradients are averaged over ranks."""
        return contextlib.nullcontext()

    @abstractmethod
    def clip(self, max_norm: float, loss_scale: float) -> Tensor:
        """Unscale and clip the gradients. Returns their global norm, the same on all ranks."""

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    @abstractmethod
    def refresh(self) -> None:
        """Make the model match the shards, after their values were written."""

    def state(self, averages: Sequence[Shard] = ()) -> State:
        return State(self.model, self.inner, self.shards, list(averages))


def norm_of(gradients: list[Tensor], device: torch.device) -> Tensor:
    norms = torch._foreach_norm(gradients) if gradients else [torch.zeros((), device=device)]
    return torch.linalg.vector_norm(torch.stack([norm.float() for norm in norms]))


def rescale(gradients: list[Tensor], norm: Tensor, max_norm: float, loss_scale: float) -> Tensor:
    """Unscale and clip in one pass, given the scaled norm. Returns the true one."""
    norm = norm / loss_scale
    if gradients and (max_norm != torch.inf or loss_scale != 1):
        torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1) / loss_scale)
    return norm


def move_buffers(model: nn.Module, device: torch.device) -> None:
    moved: dict[Tensor, Tensor] = {}  # shared buffers stay shared
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[name] = moved.setdefault(buffer, buffer.to(device))
