"""What one micro-batch allocates, moment by moment, found by running the model on fake weights."""

import contextlib
import itertools
import math
import pickle
import random
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from isotrain.commands.planning.meter import Meter, aten, nbytes, storage, tensors
from isotrain.runs.job import Job
from isotrain.training import blocks, passes
from isotrain.training.batches import MicroBatch
from isotrain.training.precision import autocast
from isotrain.zero import find_blocks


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

    def scaled(self, factor: float) -> "Trace":
        moments = [Moment(name, *(int(n * factor) for n in rest)) for name, *rest in self.moments]
        return Trace(moments, int(self.inputs * factor))


def trace(job: Job, model: Any, pair: list[Any], size: int, recompute: bool) -> Trace:
    """One training pass and one evaluation pass."""
    config, meter, moments = job.config, _CastMeter(), []
    batch = _micro_batch(job, pair, size)

    def mark(name: str | None, parameter: Tensor | None = None) -> None:
        if parameter is not None:
            parameter.grad = None
        moments.append(Moment(name, meter.peak, meter.live, meter.casts()))
        meter.peak = meter.live

    kernels = _gpu_kernels() if job.device == "cuda" else contextlib.nullcontext()
    with _faked(job, model, meter), kernels:
        blocks.transform(model, config.sharding.blocks, recompute, compile=False)
        for name, p in model.named_parameters():
            if p.requires_grad:
                p.register_post_accumulate_grad_hook(lambda p, name=name: mark(name, p))
        inside = nn.ModuleList(find_blocks(model, config.sharding.blocks).values())
        meter.weights = {storage(p) for p in inside.parameters() if p.requires_grad}
        counts = passes.count(model, MicroBatch(batch, size, 0))
        with meter:
            outputs = _forward(job, model, batch)
            mark(None)
            passes.objective(outputs, counts, 1.0).backward()
        if job.data.val is None:
            return Trace(moments, nbytes(batch))
        model.eval()
        with meter, torch.no_grad():
            outputs = _forward(job, model, batch)
    rows = nbytes([out for out in outputs.values() if out.ndim and hasattr(model, "metrics")])
    # They wait on the host, where each rank has its own, everybody's, and all of them joined.
    rows *= 3 * math.ceil(len(job.data.val) / size) * (job.device == "cpu")
    return Trace(moments, nbytes(batch), meter.peak + rows)


def survey(job: Job, model: Any, pair: list[Any]) -> tuple[float, str | None]:
    """The FLOPs of a sample's forward pass, and why the micro-batch size matters, if it does."""
    sizes = {n for t in tensors([job.data.collate(pair), model.state_dict()]) for n in t.shape}
    primes = (n for n in itertools.count(7) if all(n % d for d in range(2, n)))
    # A factor of no other size, even one shifted by 1, marks the tensors with a row per sample.
    meter = _Surveyor(next(p for p in primes if all(1 < n % p < p - 1 for n in sizes - {0, 1})))
    batch = _micro_batch(job, pair, meter.rows)
    with _faked(job, model, meter), meter:
        before = pickle.dumps([random.getstate(), np.random.get_state()])
        _forward(job, model, batch)
    draws = before != pickle.dumps([random.getstate(), np.random.get_state()])
    return meter.flops / meter.rows, "randomness" if draws else meter.reason


def extremes(job: Job) -> list[Any]:
    """The largest sample, to which a micro-batch is padded, and the smallest, which is masked."""

    def size(sample: Any) -> int:
        leaves = torch.utils._pytree.tree_leaves(sample)
        return sum(
            len(x) if isinstance(x, str) else math.prod(getattr(x, "shape", ())) for x in leaves
        )

    def spread(most: int) -> Iterator[Any]:
        for part in filter(None, (job.data.train, job.data.val)):
            yield from (part[i] for i in range(0, len(part), math.ceil(len(part) / most)))

    alike = len(set(map(size, spread(64)))) == 1
    largest = smallest = job.data.train[0]
    for sample in () if alike else spread(100_000):
        largest, smallest = max(largest, sample, key=size), min(smallest, sample, key=size)
    return [largest, smallest]


def _micro_batch(job: Job, pair: list[Any], size: int) -> Any:
    return job.data.collate([*pair, *[pair[0]] * size][:size])


def _forward(job: Job, model: Any, batch: Any) -> dict[str, Tensor]:
    with autocast(job.config.precision, torch.device("cpu")):
        return passes.check_outputs(model, None, model(batch))


@contextlib.contextmanager
def _faked(job: Job, model: Any, meter: Meter) -> Iterator[None]:
    """Give the model fake parameters and put it in training mode, for a while."""
    half = job.config.precision == "bf16_weights"
    before = [(m, dict(vars(m)), dict(m._parameters), dict(m._buffers)) for m in model.modules()]
    fakes = {}
    for p in model.parameters():
        dtype = torch.bfloat16 if half and p.dtype == torch.float32 else p.dtype
        fakes[p] = nn.Parameter(meter.fake(p.shape, dtype), p.requires_grad)
    for module, _, parameters, buffers in before:
        module._parameters.update({name: fakes.get(p) for name, p in parameters.items()})
        for name, b in buffers.items():
            if b is not None and b.is_meta:
                module._buffers[name] = meter.fake(b.shape, b.dtype)
    try:
        passes.mode_setter(model)()
        if hasattr(model, "on_update"):
            model.on_update(job.config.trainer.max_steps)
        yield
    finally:
        for module, attributes, parameters, buffers in before:
            module.__dict__ = attributes | {"_parameters": parameters, "_buffers": buffers}


def _gpu_kernels() -> contextlib.AbstractContextManager:
    """With dropout, the CPU's attention keeps every score. A GPU's fused kernel keeps none."""
    plain = F.scaled_dot_product_attention

    def fused(*args: Any, **kwargs: Any) -> Tensor:
        kwargs |= dict(zip(("dropout_p", "is_causal"), args[4:], strict=False))
        kwargs["dropout_p"] = 0.0
        return plain(*args[:4], **kwargs)

    return mock.patch.object(F, "scaled_dot_product_attention", fused)


class _CastMeter(Meter):
    def __init__(self) -> None:
        super().__init__()
        self.weights: set[int] = set()
        self._casts: set[int] = set()

    def saw(self, func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if func is aten._to_copy.default and storage(inputs[0]) in self.weights:
            self._casts.add(storage(outputs[0]))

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
        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        if torch.Tag.nondeterministic_seeded in func.tags:
            if "attention" not in func.name() or given.get("dropout_p"):
                self.reason = self.reason or "dropout or other randomness"
        elif "batch_norm" in func.name() and given.get("training"):
            self.reason = self.reason or "batch statistics"
        return result

    def saw(self, func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        by_sample = any(t.numel() % self.rows == 0 for t in inputs)
        pooled = [t for t in inputs if storage(t) in self._pooled]
        pairwise = any(t.numel() and t.numel() % self.rows**2 == 0 for t in outputs)
        if pairwise or (pooled and by_sample) or (len(pooled) > 1 and func is aten.mul.Tensor):
            self.reason = self.reason or "samples that interact"
        for t in outputs if by_sample or pooled else ():
            fresh = storage(t) not in map(storage, inputs) and t.is_floating_point()
            if fresh and t.numel() % self.rows and "attention" not in func.name():
                self._pooled.add(storage(t))

    def _free(self, key: int) -> None:
        self._pooled.discard(key)
        super()._free(key)
