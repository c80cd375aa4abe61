"""What the loop may ask of a strategy."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isotrain.checkpoint import State
from isotrain.config import Config
from isotrain.errors import UserError
from isotrain.zero import Shard
from isotrain.zero.torch_internals import buffer_slots, foreach_mul_, foreach_norm


class Needs(NamedTuple):
    """What a run asks of a strategy. None stands for what is not known yet."""

    precision: str | None = None
    device: str | None = None
    optimizer_class: Any = None
    model: nn.Module | None = None
    exact: bool = False
    offload: bool = False
    replicas: int = 1  # groups of sharding.group_size ranks


class Sharding(ABC):
    model: Any  # the user's own module, with its own names and methods
    forward: nn.Module  # what to call for a training pass
    optimizer: Optimizer  # what to step and to schedule
    inner: Optimizer  # the plain optimizer, whose state is keyed by `Shard.values`
    shards: list[Shard]  # what this rank owns

    replicated = False  # every rank holds the whole optimizer
    exact = False  # if so, gradients are summed over the ranks, and not averaged
    # True at stage 3, where a rank sends its shards to others until its forward pass has ended.
    serves_during_forward = False

    OPTIONS: tuple[str, ...] = ()  # the keys under `sharding` that the constructor takes

    @classmethod
    def arguments(cls, config: Config) -> dict[str, Any]:
        """What the constructor gets after the model, optimizer factory, groups and ranks."""
        return {key: getattr(config.sharding, key) for key in cls.OPTIONS}

    @staticmethod
    def shards_weights(config: Config) -> bool:
        """If so, the constructor takes `init`, with which it fills a model that is empty."""
        return False

    @staticmethod
    def refusal(needs: Needs) -> str | None:
        """Why this strategy cannot run that, and which can. It follows the strategy's name."""
        return None

    @classmethod
    def check(cls, needs: Needs) -> None:
        if reason := cls.refusal(needs):
            raise UserError(f"sharding={cls.__module__.rpartition('.')[2]} {reason}.")

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager:
        """Wraps one micro-batch. By the end of the `last`, gradients are averaged over ranks."""
        return contextlib.nullcontext()

    def standing_in(self) -> contextlib.AbstractContextManager:
        """Wraps a micro-batch of weight zero, which only keeps this rank in step."""
        return contextlib.nullcontext()

    def in_hook(self) -> contextlib.AbstractContextManager:
        """Wraps a hook, which may call the model and write to its parameters like a plain one."""
        return contextlib.nullcontext()

    def wait_for_weights(self) -> None:
        """Finish what the last step left under way, before the shards are written."""

    def rejoin(self) -> None:
        """Called on all ranks, of which some may have left a forward pass by an error."""

    def keep_edits(self) -> None:
        """Make the shards match the model, after a hook may have written to it."""

    def gradients(self) -> tuple[list[Shard], float]:
        """Before `clip`: this rank's pieces of the gradient, and what to divide them by."""
        return [
            replace(s, values=s.values.grad) for s in self.shards if s.values.grad is not None
        ], 1

    @contextlib.contextmanager
    def editable_gradients(self) -> Iterator[tuple[dict[str, Tensor], float]]:
        """Like `gradients`, but by name, and each in the shape of its shard."""
        pieces, divisor = self.gradients()
        yield {piece.name: piece.values for piece in pieces}, divisor

    def grad_norm(self, loss_scale: float) -> Tensor:
        """What `clip` would return. It changes nothing."""
        return self.clip(math.inf, 1.0) / loss_scale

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


def group_size_of(wanted: int | None, ranks: int) -> int:
    """How many ranks share one copy of the state. A run on fewer ranks has one group."""
    size = ranks if wanted is None else min(wanted, ranks)
    if size < 1 or ranks % size:
        raise UserError(
            f"sharding.group_size={wanted} does not divide the {ranks} processes. "
            "Set it to the number of GPUs in a node, or to null."
        )
    return size


@contextlib.contextmanager
def one_backward_pass(count: Callable[[], int]) -> Iterator[None]:
    """With `exact`, the order of a micro-batch's gradient is that of its one backward pass."""
    before = count()
    yield
    if count() > before + 1:
        raise UserError(
            "exact=true cannot hold for a model that calls backward() itself. Return that loss, "
            "or use torch.autograd.grad."
        )


def weight_dtype(config: Config) -> torch.dtype | None:
    """What fp32 weights are cast to, while their shards stay fp32."""
    return torch.bfloat16 if config.precision == "bf16_weights" else None


def norm_of(gradients: list[Tensor], device: torch.device) -> Tensor:
    values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    norms = foreach_norm(values) if values else [torch.zeros((), device=device)]
    dtype = torch.double if any(norm.dtype == torch.double for norm in norms) else torch.float
    return torch.linalg.vector_norm(torch.stack([norm.to(dtype) for norm in norms]))


def rescale(gradients: list[Tensor], norm: Tensor, max_norm: float, loss_scale: float) -> Tensor:
    """Unscale and clip in one pass, given the scaled norm. Returns the true one."""
    norm = norm / loss_scale
    if gradients and (max_norm != torch.inf or loss_scale != 1):
        factor = (max_norm / (norm + 1e-6)).clamp(max=1) / loss_scale
        for sparse in (gradient for gradient in gradients if gradient.is_sparse):
            sparse.mul_(factor)
        if dense := [gradient for gradient in gradients if not gradient.is_sparse]:
            foreach_mul_(dense, factor)
    return norm


def move_buffers(model: nn.Module, device: torch.device) -> None:
    moved: dict[Tensor, Tensor] = {}  # shared buffers stay shared
    for module in model.modules():
        for name, buffer in buffer_slots(module).items():
            if buffer is not None:
                buffer_slots(module)[name] = moved.setdefault(buffer, buffer.to(device))
