"""BatchNorm and spectral norm end each update in the state that one process would give them.

Both change buffers in every forward pass, so one process threads them through the micro-batches in
order. Here micro-batch `j` runs on rank `j % size`, at the same time as its neighbours.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from isotrain.zero.torch_internals import BatchNorm, foreach_copy_, spectral_norms

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def norm_buffers(module: nn.Module) -> set[str]:
    """The names of this module's buffers that are handled here."""
    names = {name for *_, pair in spectral_norms(module) for name in pair}
    return names.union(_STATISTICS) if _keeps_statistics(module) else names


def uses_batch_statistics(model: nn.Module) -> bool:
    """In the mode that it is in."""
    norms = (module for module in model.modules() if isinstance(module, BatchNorm))
    return any(norm.training or norm.running_mean is None for norm in norms)


class _AnyBatchNorm(BatchNorm):
    def _check_input_dim(self, input: Tensor) -> None:
        """Like SyncBatchNorm, it takes any number of axes."""


def unsync_batch_norms(model: nn.Module) -> None:
    """SyncBatchNorm's own exchange would join the micro-batches that happen to run side by side."""
    for module in model.modules():
        if type(module) is nn.SyncBatchNorm:
            module.__class__ = _AnyBatchNorm  # type: ignore[assignment]


def _keeps_statistics(module: nn.Module) -> bool:
    return isinstance(module, BatchNorm) and all(
        getattr(module, n) is not None for n in _STATISTICS
    )


class BatchNorms:
    """Each micro-batch starts from the update's statistics. Their changes are replayed in order.

    `k` calls take the statistics from `start` to `a * start + b`, where `a = (1 - momentum) ** k`.
    So a micro-batch that ended at `end` would take another `value` to `end + a * (value - start)`.
    """

    # While spread.py sums the statistics, it runs the layers. No layer refers to it, so they copy.
    intercept: ClassVar[Callable[..., Any] | None] = None

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._ranks = ranks
        self._modules: list[Any] = [m for m in model.modules() if _keeps_statistics(m)]
        for number, (name, module) in enumerate(model.named_modules()):
            if isinstance(module, BatchNorm):
                module.forward = functools.partial(_run_layer, module, number, name, module.forward)  # type: ignore[method-assign]

    def begin(self) -> None:
        self._ends: list[tuple[Tensor, Tensor]] = []
        if self._modules:
            self._start = self._read()

    @contextlib.contextmanager
    def micro_batch(self) -> Iterator[None]:
        yield
        if self._modules:
            self._ends.append(self._read())
            self._write(*self._start)

    @torch.no_grad()
    def finish(self) -> None:
        if not self._modules:
            return
        value, count = start, first_count = self._start
        sizes = [module.running_mean.numel() * 2 for module in self._modules]
        # For each element of the statistics, the number of its module.
        owner = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        momenta = [torch.nan if m.momentum is None else m.momentum for m in self._modules]
        kept = (1 - torch.tensor(momenta, dtype=start.dtype))[owner].to(start.device)
        owner = owner.to(start.device)
        for end, end_count in zip(*map(self._in_order, zip(*self._ends, strict=True)), strict=True):
            count = count + end_count - first_count
            calls = (end_count - first_count)[owner]
            moving = end + kept**calls * (value - start)
            # With no momentum, the statistics are the mean of all calls so far.
            gain = calls * (end - value) + first_count[owner] * (end - start)
            after = torch.where(kept.isnan(), value + gain / count[owner], moving)
            value = torch.where(calls > 0, after, value)
        self._write(value, count)

    def _in_order(self, mine: tuple[Tensor, ...]) -> Tensor:
        """A row for each micro-batch of all ranks."""
        parts = [torch.stack(mine)]
        if self._ranks.size > 1:
            own, parts = parts[0], [torch.empty_like(parts[0]) for _ in range(self._ranks.size)]
            dist.all_gather(parts, own)
        return torch.stack(parts, dim=1).flatten(0, 1)

    def _buffers(self) -> tuple[list[Tensor], list[Tensor]]:
        statistics = [b for m in self._modules for b in (m.running_mean, m.running_var)]
        return statistics, [module.num_batches_tracked for module in self._modules]

    @torch.no_grad()
    def _read(self) -> tuple[Tensor, Tensor]:
        statistics, counts = self._buffers()
        flat = torch.cat(statistics)
        return flat.to(torch.promote_types(flat.dtype, torch.float32)), torch.stack(counts)

    @torch.no_grad()
    def _write(self, values: Tensor, count: Tensor) -> None:
        statistics, counts = self._buffers()
        foreach_copy_(statistics, values.split([b.numel() for b in statistics]))
        foreach_copy_(counts, count.unbind())


def _run_layer(
    module: Any, number: int, name: str, forward: Callable, *args: Any, **kwargs: Any
) -> Tensor:
    """One value for each channel has no variance, so the running statistics normalise it."""
    if BatchNorms.intercept:
        return BatchNorms.intercept(number, forward, *args, **kwargs)
    x = args[0] if args else next(iter(kwargs.values()))
    if (
        x.ndim < 2
        or x.numel() != x.shape[1]
        or not (module.training or module.running_mean is None)
    ):
        return forward(*args, **kwargs)
    if module.running_mean is None:
        raise UserError(
            f"{name} got one value for each channel, and keeps no running statistics to use "
            "instead. Set track_running_stats=True, or use batch sizes that leave no lone sample."
        )
    module.training = False
    try:
        return forward(*args, **kwargs)
    finally:
        module.training = True


class SpectralNorms:
    """A rank first repeats the power iterations that earlier micro-batches make on other ranks.

    They depend on the weight alone, but how often each micro-batch calls a layer is known only
    afterwards. The last update's counts are the guess. If that was wrong, the passes run again.
    """

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._ranks = ranks
        self._layers: list[tuple[nn.Module, tuple[str, str]]] = []
        for module in model.modules() if ranks.size > 1 else ():
            for owner, method, names in spectral_norms(module):
                self._layers.append((module, names))
                iterate = functools.partial(_caught_up, module, names[0], getattr(owner, method))
                setattr(owner, method, iterate)
        self._guess = [[1] * len(self._layers)]  # each layer's calls, for each micro-batch

    def begin(self) -> None:
        self._start = [[b.clone() for b in pair] for pair in self._vectors()]
        self._calls: list[list[int]] = []

    @contextlib.contextmanager
    def micro_batch(self, real: bool, spread: bool) -> Iterator[None]:
        place = 0 if spread else len(self._calls) * self._ranks.size + self._ranks.rank
        others = [self._guessed(j) for j in range(max(0, place + 1 - self._ranks.size), place)]
        for layer, (u, _) in enumerate(self._vectors()):
            # On the buffer, so that a recomputed pass finds them as the first pass did.
            u.behind, u.calls = getattr(u, "behind", 0) + sum(calls[layer] for calls in others), 0
        yield
        if real:
            self._calls.append([u.calls for u, _ in self._vectors()])

    @torch.no_grad()
    def finish(self, void: bool = False) -> bool:
        """False if the passes must run again, as `void` ones must. They have then left no trace."""
        if not self._layers:
            return not void
        size, mine = self._ranks.size, [[b.cpu().clone() for b in pair] for pair in self._vectors()]
        calls, vectors = zip(*self._ranks.gather((self._calls, mine)), strict=True)
        actual = [calls[j % size][j // size] for j in range(sum(map(len, calls)))]
        right = not void and all(made == self._guessed(j) for j, made in enumerate(actual[:-1]))
        self._guess = actual
        for layer, pair in enumerate(self._vectors()):
            callers = [j % size for j, made in enumerate(actual) if made[layer]]
            final = vectors[callers[-1]][layer] if callers and right else self._start[layer]
            for buffer, values in zip(pair, final, strict=True):
                buffer.copy_(values)
            pair[0].behind = 0
        return right

    def _guessed(self, place: int) -> list[int]:
        return self._guess[min(place, len(self._guess) - 1)]

    def _vectors(self) -> list[list[Any]]:
        return [[getattr(module, name) for name in names] for module, names in self._layers]


@torch.compiler.disable
def _caught_up(
    module: nn.Module, name: str, iterate: Callable, *args: Any, **kwargs: Any
) -> Tensor:
    u = getattr(module, name)
    if module.training and hasattr(u, "behind"):
        with torch.no_grad():
            for _ in range(u.behind):
                iterate(*args, **kwargs)
        u.behind, u.calls = 0, u.calls + 1
    return iterate(*args, **kwargs)
