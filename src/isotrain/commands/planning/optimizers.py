"""What an optimizer allocates, found by stepping it."""

import contextlib
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.commands.planning.meter import Meter, nbytes, replaced, tensors
from isotrain.errors import UserError
from isotrain.optim.checks import is_schedule_free, splitting_refusal
from isotrain.optim.phased import Phased
from isotrain.zero import is_elementwise
from isotrain.zero.inner import needs_closure
from isotrain.zero.torch_internals import ITEM, defaults_to_foreach

SIDE = 256  # of the real matrices that stand in for large ones


class OptimizerCost:
    def __init__(self, factory: functools.partial, groups: dict[str, dict], device: str) -> None:
        """`groups` has each trained parameter's group, by name."""
        self.factory, self.groups, self.device = factory, groups, device
        self.whole = not is_elementwise(factory.func)
        turns = defaults_to_foreach(factory.func)
        left = not factory.keywords.get("fused") and factory.keywords.get("foreach") is None
        self._on_gpu = {"foreach": True} if device == "cuda" and turns and left else {}
        distinct = {id(group): group for group in groups.values()}
        try:
            self._rates = {key: self._probe(group) for key, group in distinct.items()}
        except (RuntimeError, ValueError, TypeError) as error:
            name = factory.func.__name__
            raise UserError(f"{name} fails a trial step on the CPU: {error}") from None
        self._states: dict[Any, int] = {}
        self.schedule_free = is_schedule_free(factory.func)
        with _without_gpus():
            self.splitting_refusal = splitting_refusal(factory, list(distinct.values()), "cpu")

    def of(self, pieces: dict[str, Tensor]) -> tuple[int, int]:
        """For stepping these meta tensors: the bytes of the state, and of the temporaries."""
        state, by_group = 0, defaultdict(list)
        for name, piece in pieces.items():
            group = self.groups[name]
            if (key := (id(group), piece.shape, piece.dtype)) not in self._states:
                self._states[key] = self._state(group, piece)
            state += self._states[key]
            by_group[id(group)].append(nbytes(piece))
        scratch = 0.0
        for group_id, sizes in by_group.items():
            largest, second, *rest = sorted([*sizes, 0], reverse=True)
            _, *rates = self._rates[group_id]
            scratch = max(scratch, rates[0] * largest + rates[1] * second + rates[2] * sum(rest))
        return state, int(scratch)

    def _probe(self, group: dict) -> list[float]:
        """For each byte: the state, and the temporaries of a first, second and third tensor.

        A loop's temporaries follow its largest tensors; a `foreach` kernel's, all of them.
        """
        shape = (SIDE * SIDE,) if group["kind"] == "vector" else (SIDE, SIDE)
        runs = [
            self._step(group, CustomOpMeter(self.device), [torch.ones(shape) for _ in range(n)])
            for n in (1, 2, 3)
        ]
        more = (b - a for a, b in itertools.pairwise([0, *(scratch for _, scratch in runs)]))
        return [max(n, 0) / (4 * SIDE * SIDE) for n in (runs[0][0], *more)]

    def _state(self, group: dict, piece: Tensor) -> int:
        if self.whole:
            meter = FakeItemMeter()
            with contextlib.suppress(Exception):  # it needs real values, so the probe must do
                return self._step(group, meter, [meter.fake(piece.shape, piece.dtype)])[0]
        return math.ceil(self._rates[id(group)][0] * nbytes(piece))

    def _step(self, group: dict, meter: Meter, values: list[Tensor]) -> tuple[int, int]:
        parameters = [nn.Parameter(value) for value in values]
        options = {**self._on_gpu, **group, "params": parameters}
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        with meter, _without_gpus():
            optimizer = self.factory([options])
            if is_schedule_free(optimizer):
                optimizer.train()
            for _ in range(2):  # the first step makes the state
                meter.peak = 0
                optimizer.step(*[lambda: torch.ones(())] * needs_closure(type(optimizer)))
        parts = optimizer.optimizers.values() if isinstance(optimizer, Phased) else [optimizer]
        state = [t for part in parts for t in tensors(list(part.state.values())) if t.ndim]
        return nbytes(state), max(meter.peak - meter.live, 0)


@contextlib.contextmanager
def _without_gpus() -> Iterator[None]:
    """torch's optimizers ask the GPU's stream at each step, which would start CUDA here.

    This process would then hold a context on the first GPU, and could not fork CPU workers.
    """
    with (
        replaced(torch.cuda, "is_available", lambda: False),
        replaced(torch.accelerator, "current_accelerator", lambda **_: None),
    ):
        yield


class CustomOpMeter(Meter):
    """Looks inside a library's own operations, which on a CPU are often plain torch code."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.on_cpu = device == "cpu"

    def run(self, func: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        if self.on_cpu and inputs and func.namespace not in ("aten", "profiler"):
            with self:
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        return func(*args, **kwargs)


class FakeItemMeter(Meter):
    """The size of the state does not depend on the numbers that a step reads, so any will do."""

    def run(self, func: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        if func is ITEM and type(inputs[0]) is not Tensor:
            return 1.0 if inputs[0].is_floating_point() else 1
        return super().run(func, inputs, args, kwargs)
