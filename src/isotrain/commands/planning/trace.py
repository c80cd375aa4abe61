"""What one micro-batch allocates, moment by moment, found by running the model on fake weights."""

import contextlib
import itertools
import math
import pickle
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from isotrain.commands.planning.fake_state import on_fake_weights
from isotrain.commands.planning.meter import Meter, aten, nbytes, replaced, tensors
from isotrain.data.base import named_sets
from isotrain.runs.job import Job
from isotrain.training import blocks
from isotrain.training.batches import MicroBatch
from isotrain.training.contract import hook
from isotrain.training.head_loss import whole_logits
from isotrain.training.seeds import reseed
from isotrain.training.update import update
from isotrain.zero import find_blocks
from isotrain.zero.torch_internals import (
    CAST,
    operator_schema,
    storage_id,
    tree_leaves,
)


class Moment(NamedTuple):
    """The stretch of a pass that ends with the forward pass, or with a parameter's gradient."""

    name: str | None  # of that parameter
    peak: int  # the most that was alive, without earlier gradients
    after: int  # what is left at its end, without its gradient
    casts: int  # how much of that is autocast's copies of the blocks' trained weights


class Trace(NamedTuple):
    moments: list[Moment]
    inputs: int = 0  # the micro-batch itself
    evaluation: int = 0  # the peak of a validation pass, with the rows kept for `model.metrics`
    left_out: str | None = None  # why that pass could not be traced

    def scaled(self, factor: float) -> "Trace":
        moments = [Moment(name, *(int(n * factor) for n in rest)) for name, *rest in self.moments]
        return Trace(moments, int(self.inputs * factor))


def trace(job: Job, model: Any, pair: list[Any], size: int, recompute: bool) -> Trace:
    """One update of one micro-batch, and one evaluation pass."""
    config, meter, moments = job.config, _CastMeter(), []
    micro = _micro_batch(job, pair, size)

    def mark(name: str | None, parameter: Tensor | None = None) -> None:
        if parameter is not None:
            parameter.grad = None
        moments.append(Moment(name, meter.peak, meter.live, meter.casts()))
        meter.peak = meter.live

    kernels = _gpu_kernels() if job.device == "cuda" else contextlib.nullcontext()
    with on_fake_weights(config, model, meter, after_forward=lambda: mark(None)) as state, kernels:
        blocks.transform(model, config.sharding.blocks, recompute, compile=False)
        for name, p in model.named_parameters():
            if p.requires_grad:
                p.register_post_accumulate_grad_hook(lambda p, name=name: mark(name, p))
        inside = nn.ModuleList(find_blocks(model, config.sharding.blocks).values())
        meter.weights = {storage_id(p) for p in inside.parameters() if p.requires_grad}
        copies = math.ceil(config.trainer.batch_size / size)  # `batch_loss` sees the global batch
        state.passes.in_order = lambda rows: rows * copies  # type: ignore[method-assign]
        update(state, config.trainer.max_steps, [micro])
        if job.data.val is None:
            return Trace(moments, nbytes(micro.batch))
        model.eval()
        try:
            with meter, torch.no_grad():
                outputs = state.passes.forward(model, micro)
        except Exception as error:  # as when it generates text: the update's figures still hold
            return Trace(moments, nbytes(micro.batch), left_out=brief(error))
    rows = nbytes([out for out in outputs.values() if out.ndim and hook(model, "metrics")])
    # They wait on the host, where each rank has its own, everybody's, and all of them joined.
    samples = max(map(len, named_sets(job.data.val).values()))
    rows *= 3 * math.ceil(min(samples, config.trainer.eval_samples or samples) / size)
    rows *= job.device == "cpu"
    return Trace(moments, nbytes(micro.batch), meter.peak + rows)


def survey(job: Job, model: Any, pair: list[Any]) -> tuple[float, str | None]:
    """The FLOPs of a sample's forward pass, and why the micro-batch size matters, if it does."""
    sizes = {n for t in tensors([job.data.collate(pair), model.state_dict()]) for n in t.shape}
    primes = (n for n in itertools.count(7) if all(n % d for d in range(2, n)))
    # A factor of no other size, even one shifted by 1, marks the tensors with a row per sample.
    meter = _Surveyor(next(p for p in primes if all(1 < n % p < p - 1 for n in sizes - {0, 1})))
    micro = _micro_batch(job, pair, meter.rows)
    with on_fake_weights(job.config, model, meter) as state:
        state.call_hook("on_update", job.config.trainer.max_steps)
        reseed(micro.seed)  # as the pass will, so that only its own draws show
        before = pickle.dumps([random.getstate(), np.random.get_state()])
        with meter, whole_logits():  # a piece holds rows of several samples, though none interact
            state.passes.forward(model, micro)
    draws = before != pickle.dumps([random.getstate(), np.random.get_state()])
    return meter.flops / meter.rows, "randomness" if draws else meter.reason


def extremes(job: Job) -> list[Any]:
    """The largest sample, to which a micro-batch is padded, and the smallest, which is masked."""

    def size(sample: Any) -> int:
        leaves = tree_leaves(sample)
        return sum(
            len(x) if isinstance(x, str) else math.prod(getattr(x, "shape", ())) for x in leaves
        )

    def spread(most: int) -> Iterator[Any]:
        for part in (job.data.train, *named_sets(job.data.val).values()):
            yield from (part[i] for i in range(0, len(part), math.ceil(len(part) / most)))

    alike = len(set(map(size, spread(64)))) == 1
    largest = smallest = job.data.train[0]
    for sample in () if alike else spread(100_000):
        largest, smallest = max(largest, sample, key=size), min(smallest, sample, key=size)
    return [largest, smallest]


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.120}"


def _micro_batch(job: Job, pair: list[Any], size: int) -> MicroBatch:
    return MicroBatch(job.data.collate([*pair, *[pair[0]] * size][:size]), size, seed=0)


def _gpu_kernels() -> contextlib.AbstractContextManager:
    """With dropout, the CPU's attention keeps every score. A GPU's fused kernel keeps none."""
    plain = F.scaled_dot_product_attention

    def fused(*args: Any, **kwargs: Any) -> Tensor:
        kwargs |= dict(zip(("dropout_p", "is_causal"), args[4:], strict=False))
        kwargs["dropout_p"] = 0.0
        return plain(*args[:4], **kwargs)

    return replaced(F, "scaled_dot_product_attention", fused)


class _CastMeter(Meter):
    def __init__(self) -> None:
        super().__init__()
        self.weights: set[int] = set()
        self._casts: set[int] = set()

    def saw(self, func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if func is CAST and storage_id(inputs[0]) in self.weights:
            self._casts.add(storage_id(outputs[0]))

    def casts(self) -> int:
        return sum(self.sizes[key] for key in self._casts)

    def _free(self, key: int) -> None:
        self._casts.discard(key)
        super()._free(key)


class _Surveyor(Meter):
    """Watches for randomness, and for values that flow from one sample to another."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows, self.flops = rows, 0
        self.reason: str | None = None
        self._pooled: set[int] = set()  # made from all the samples together

    def run(self, func: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        result = super().run(func, inputs, args, kwargs)
        if func.overloadpacket in flop_registry:
            self.flops += flop_registry[func.overloadpacket](*args, **kwargs, out_val=result)
        given = (
            dict(zip((a.name for a in operator_schema(func).arguments), args, strict=False))
            | kwargs
        )
        if torch.Tag.nondeterministic_seeded in func.tags:
            if "attention" not in func.name() or given.get("dropout_p"):
                self.reason = self.reason or "dropout or other randomness"
        elif "batch_norm" in func.name() and given.get("training"):
            self.reason = self.reason or "batch statistics"
        return result

    def saw(self, func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        by_sample = any(t.numel() % self.rows == 0 for t in inputs)
        pooled = [t for t in inputs if storage_id(t) in self._pooled]
        pairwise = any(t.numel() and t.numel() % self.rows**2 == 0 for t in outputs)
        if pairwise or (pooled and by_sample) or (len(pooled) > 1 and func is aten.mul.Tensor):
            self.reason = self.reason or "samples that interact"
        for t in outputs if by_sample or pooled else ():
            fresh = storage_id(t) not in map(storage_id, inputs) and t.is_floating_point()
            if fresh and t.numel() % self.rows and "attention" not in func.name():
                self._pooled.add(storage_id(t))

    def _free(self, key: int) -> None:
        self._pooled.discard(key)
        super()._free(key)
