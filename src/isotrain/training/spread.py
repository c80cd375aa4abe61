"""A global batch that is one micro-batch, spread over the ranks with BatchNorm's statistics summed.

That is layout, so it must give what one pass on one rank gives. Where it cannot, as with dropout,
the batch stays whole on rank 0.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from isotrain.config import Config
from isotrain.launch.ranks import Ranks
from isotrain.training.batches import MicroBatch
from isotrain.training.norms import BatchNorms, uses_batch_statistics
from isotrain.training.passes import Extension, Passes
from isotrain.training.precision import widened
from isotrain.training.seeds import generator_states, reseed
from isotrain.training.trials import without_trace

log = logging.getLogger(__name__)


class Spread:
    def __init__(self, passes: Passes, config: Config) -> None:
        self._passes, self._ranks, self._rounding = passes, passes.ranks, 10 * config.loss_tolerance
        one_micro_batch = config.trainer.micro_batch_size >= config.trainer.batch_size
        self.possible = one_micro_batch and passes.ranks.size > 1  # until it fails once
        self.active = False
        self._tried: set[str | None] = set()  # phases

    def piece(self, whole: MicroBatch, samples: int) -> MicroBatch | None:
        """This rank's part of the batch, or None. Every rank has the `whole`, if as a stand-in."""
        passes = self._passes
        if not self.possible or samples < self._ranks.size:
            return None
        if not uses_batch_statistics(passes.model):
            self._give_up("it is no larger than trainer.micro_batch_size")
        elif passes.exact or getattr(passes.model, "couples_samples", False):
            self._give_up("exact=true" if passes.exact else "the model sets couples_samples")
        elif passes.phase not in self._tried:
            self._tried.add(passes.phase)
            self._try(whole, samples)
        try:
            return self._mine(whole, samples, samples) if self.possible else None
        except ValueError as error:
            self._give_up(str(error))
            return None

    @contextlib.contextmanager
    def sharing(self, piece: MicroBatch) -> Iterator[None]:
        """Wraps the passes of a piece. If it is not `possible` afterwards, they are void."""
        reseed(piece.seed, device=self._ranks.device)  # as the pass will
        self._undrawn = generator_states(self._ranks.device)
        self._summed = summed = _SummedStatistics(self._ranks)
        self.active, BatchNorms.intercept = True, summed.run_layer
        try:
            yield
        finally:
            self.active, BatchNorms.intercept = False, None
        summed.agree(_END)
        if summed.obstacle:
            self._give_up(summed.obstacle)

    def extended(self, extension: Extension | None) -> Extension | None:
        return functools.partial(self._end_forward, extension) if self.active else extension

    def _end_forward(self, extension: Extension | None, outputs: dict) -> dict[str, Tensor]:
        self._summed.agree(_END, noisy=generator_states(self._ranks.device) != self._undrawn)
        BatchNorms.intercept = None  # `batch_loss` has all rows on every rank
        more = extension(outputs) if extension else {}
        BatchNorms.intercept = self._summed.run_layer
        return more

    def _try(self, whole: MicroBatch, samples: int) -> None:
        """On a few samples, since one rank may have no room for all."""
        passes, few = self._passes, min(samples, 2 * self._ranks.size)

        def sizes(micro: MicroBatch) -> dict[str, float]:
            outputs = passes.forward(passes.model, micro, self.extended(None))
            tensors = {name: x for name, x in outputs.items() if torch.is_tensor(x)}
            return {n: float((x.abs() if x.ndim else x).sum()) for n, x in tensors.items()}

        try:
            with without_trace(passes.model), passes.failing_together():
                expected = sizes(whole._replace(batch=_rows(whole.batch, samples, slice(few))))
                piece = self._mine(whole, samples, few)
            with without_trace(passes.model), passes.failing_together(), self.sharing(piece):
                try:
                    found = sizes(piece)
                except Exception:
                    self._summed.agree(_FAILED)
                    raise
        except Exception as error:
            return self._give_up(f"a trial in pieces failed ({error!s:.80})")
        found, expected = self._ranks.sum(found), self._ranks.gather(expected)[0]
        for name, value in expected.items() if self.possible else ():
            if not math.isclose(found.get(name, 0.0), value, rel_tol=self._rounding, abs_tol=1e-6):
                return self._give_up(f"its pieces give another '{name}'")

    def _mine(self, whole: MicroBatch, samples: int, first: int) -> MicroBatch:
        """This rank's share of the `first` samples."""
        rank, size = self._ranks.rank, self._ranks.size
        rows = slice(first * rank // size, first * (rank + 1) // size)
        batch = _rows(whole.batch, samples, rows)
        return whole._replace(batch=batch, samples=rows.stop - rows.start)

    def _give_up(self, reason: str) -> None:
        self.possible = False
        log.warning(
            f"Each batch stays whole on one rank, as {reason}. The others idle until "
            "trainer.micro_batch_size is set lower."
        )


def _rows(batch: Any, samples: int, rows: slice) -> Any:
    """Cut after collating, so that padding and mixing are those of the whole batch."""

    def has_rows(value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[:1] == (samples,)

    if has_rows(batch):
        return batch[rows]
    if isinstance(batch, Mapping):
        return {name: _rows(value, samples, rows) for name, value in batch.items()}
    if type(batch) in (list, tuple):
        by_sample = len(batch) == samples and not any(map(has_rows, batch))
        return batch[rows] if by_sample else type(batch)(_rows(x, samples, rows) for x in batch)
    if isinstance(batch, int | float | None) or (isinstance(batch, Tensor) and not batch.ndim):
        return batch
    raise ValueError(f"it holds a {type(batch).__name__} without a row for each sample")


_END, _FAILED = 0, 2**30  # as places in a pass, beside the layers' numbers


class _SummedStatistics(TorchFunctionMode):
    """Stands in for F.batch_norm, so that a subclass's own `forward` still does the rest."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks, self._layer = ranks, 0
        self.obstacle: str | None = None  # once all ranks know of one, none sends any more

    @torch.compiler.disable
    def run_layer(self, number: int, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        self._layer = number + 1
        with self:
            return forward(*args, **kwargs)

    def agree(self, place: int, noisy: bool = False) -> None:
        """Ranks that took different paths would otherwise hang, or mix two layers' sums."""
        if not self.obstacle:
            codes = torch.tensor([place, -place, noisy], device="cpu")
            dist.all_reduce(codes, dist.ReduceOp.MAX, self._ranks.group)
            if codes[2]:
                self.obstacle = "the model draws random numbers"
            elif codes[0] != -codes[1]:
                self.obstacle = "its pieces run different BatchNorm layers"

    def add_up(self, values: Tensor, place: int) -> Tensor:
        self.agree(place)
        total = values.clone(memory_format=torch.contiguous_format)
        if not self.obstacle:
            dist.all_reduce(total, group=self._ranks.group if total.is_cpu else None)
        return total

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return F.batch_norm(x, running_mean, running_var, weight, bias, False, momentum, eps)
        wide = widened(x)
        variance, mean = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
        # In double precision, the variance survives the subtraction below.
        own = [torch.ones_like(mean).double(), mean.double(), variance + mean.double().square()]
        count, total, squares = _Sum.apply(torch.stack(own) * x[:, 0].numel(), self, self._layer)
        mean = total / count
        variance = (squares / count - mean.square()).clamp(min=0)
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                unbiased = variance * count / (count - 1)
                running_var.lerp_(unbiased.to(running_var.dtype), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        shape = (-1, *[1] * (x.ndim - 2))
        return torch.addcmul(shift.to(wide).view(shape), wide, scale.to(wide).view(shape)).to(x)


class _Sum(torch.autograd.Function):
    """Every rank's loss depends on the total, so its gradient is a sum over the ranks too."""

    @staticmethod
    def forward(context: Any, values: Tensor, summed: _SummedStatistics, place: int) -> Tensor:
        context.arguments = summed, -place
        return summed.add_up(values, place)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Sum.apply(gradient, *context.arguments), None, None
