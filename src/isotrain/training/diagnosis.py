"""Where a loss or gradient stopped being finite. All ranks make the update's passes once more."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.errors import RunFailed
from isotrain.training.batches import MicroBatch
from isotrain.training.contract import hook
from isotrain.training.coupling import COUPLED
from isotrain.training.state import TrainState
from isotrain.training.watch import gradient_norms, weight_norms
from isotrain.zero.torch_internals import tree_leaves


class NotFinite(RunFailed):
    """Raised on all ranks together."""


def explain(state: TrainState, micro_batches: list[MicroBatch], in_loss: bool) -> str:
    """Sentences that name the first place, and the samples of that micro-batch."""
    passes, scale = state.passes, state.scaler.scale
    if broken := _not_finite(weight_norms(passes)):
        return f"The parameter {broken[0]} was not finite, or huge, when the update began."
    passes.sharded.zero_grad()
    tracer = _Tracer(in_loss, in_loss and hook(passes.model, "batch_loss") is not None)
    with tracer.attached(passes.model), torch.compiler.set_stance("force_eager"):
        state.accumulator.accumulate(micro_batches, scale)
    broken = [] if in_loss else _not_finite(gradient_norms(passes, scale))
    # With `batch_loss`, each micro-batch may have had two passes.
    mine = [
        (turn, passes.ranks.rank, cause, micro.indices)
        for turn, cause in tracer.causes.items()
        if (micro := micro_batches[turn % len(micro_batches)]).samples
    ]
    # The last of the model's parameters is the first that the backward pass reaches.
    parameter = f" It spoils {len(broken)} parameter(s), from {broken[-1]} back." if broken else ""
    if not (found := sorted(item for own in passes.ranks.gather(mine) for item in own)):
        other = ", or it arose in batch_loss" if hook(passes.model, "batch_loss") else ""
        return f"No single pass shows it again: a sum may have overflowed{other}.{parameter}"
    *_, cause, indices = found[0]
    listed = ", ".join(map(str, indices[:64])) + ", ..." * (len(indices) > 64)
    return f"It arose in {cause}.{parameter}\nThat micro-batch has the training samples {listed}."


def _not_finite(norms: dict[str, float]) -> list[str]:
    return [name for name, norm in norms.items() if not math.isfinite(norm)]


class _Tracer:
    """Blames the innermost module that was running, for each pass of the whole model."""

    def __init__(self, in_loss: bool, couples: bool) -> None:
        self.causes: dict[int, str] = {}
        self._in_loss, self._couples, self._turn = in_loss, couples, -1
        self._running: list[str] = []
        self._suspect: str | None = None
        self._claimed: set[Any] = set()  # autograd's nodes

    @contextlib.contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for path, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter = functools.partial(self._enter, path)
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._leave))
            yield

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not path:
            self._turn, self._suspect, self._claimed = self._turn + 1, None, set()
            if any(map(_is_spoilt, _tensors(args))):
                self._suspect = "the data: the batch itself holds such a value"
        elif self._running:
            self._inspect((args, kwargs))
        else:  # activation checkpointing is recomputing it
            return
        kind = type(module).__name__.removeprefix("FSDP")  # which makes a subclass of each block
        self._running.append(f"{path or 'the model'} ({kind})")

    def _leave(self, module: nn.Module, args: Any, outputs: Any) -> None:
        if not self._running:
            return
        self._inspect(outputs)
        name = self._running.pop()
        # A value that is masked away on the way to the loss does no harm.
        if not self._running and any(
            not out.isfinite() if key.startswith("loss") else self._couples and _is_spoilt(out)
            for key, out in outputs.items()
            if key != COUPLED
        ):
            self.causes[self._turn] = self._suspect or f"the forward pass of {name}"

    def _inspect(self, values: Any) -> None:
        tensors, name = _tensors(values), self._running[-1]
        if self._in_loss:
            if self._suspect is None and any(map(_is_spoilt, tensors)):
                self._suspect = f"the forward pass of {name}"
            return
        nodes = [tensor.grad_fn for tensor in tensors]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._claimed:
                self._claimed.add(node)
                cause = f"the backward pass of {name}, at {node.name()}"
                node.register_hook(functools.partial(self._after_node, cause))
                nodes += [following for following, _ in node.next_functions]

    def _after_node(self, cause: str, gradients: Any, _: Any) -> None:
        if self._turn not in self.causes and not all(
            t.isfinite().all() for t in _tensors(gradients)
        ):
            self.causes[self._turn] = cause


def _tensors(values: Any) -> list[Tensor]:
    leaves = (leaf for leaf in tree_leaves(values) if torch.is_tensor(leaf))
    return [t for t in leaves if t.is_floating_point() and t.layout == torch.strided]


def _is_spoilt(tensor: Tensor) -> bool:
    """Minus infinity is how attention is masked."""
    return bool((tensor.isnan() | tensor.isposinf()).any())
