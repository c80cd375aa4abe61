"""One rank's memory under a layout: the trace of a pass, laid over what each strategy holds."""

import functools
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isotrain import build
from isotrain.commands.planning.empty_model import EmptyModel
from isotrain.commands.planning.meter import nbytes
from isotrain.commands.planning.optimizers import OptimizerCost
from isotrain.commands.planning.peaks import Pass
from isotrain.commands.planning.trace import Moment, Trace
from isotrain.config import Config
from isotrain.sharding import strategy
from isotrain.sharding.base import group_size_of
from isotrain.zero import ChunkPlan, find_blocks, search_chunks
from isotrain.zero.blocks import parameter_homes

NAMES = ("ddp", "zero1", "zero2", "zero3", "fsdp")
COLUMNS = ("weights", "gradients", "optimizer", "activations", "buffers")
MARGIN = 0.03  # for what kernels allocate inside, where no trace can look


class Layout(NamedTuple):
    name: str
    micro_batch_size: int
    recompute: bool = False
    offload: bool = False

    @property
    def stage(self) -> int | None:
        return int(self.name[-1]) if self.name.startswith("zero") else None

    @property
    def strategy(self) -> Any:
        return self.name.rstrip("123")

    def overrides(self) -> list[str]:
        return [
            f"sharding={self.strategy}",
            *([f"sharding.stage={self.stage}"] if self.stage else []),
            *(["sharding.offload=true"] if self.offload else []),
            f"trainer.micro_batch_size={self.micro_batch_size}",
            f"trainer.activation_checkpointing={str(self.recompute).lower()}",
        ]


@dataclass(frozen=True)
class State:
    """What a rank owns, in bytes."""

    weights: int
    gradients: int
    optimizer: int  # with the master weights and the moving average
    scratch: int  # the optimizer's temporaries
    gathered: int = 0  # buffers for stage 3's blocks
    received: int = 0  # buffers for the gradients that peers send
    host: int = 0  # offloaded

    @property
    def owned(self) -> int:
        return self.weights + self.gradients + self.optimizer


@dataclass(frozen=True)
class Estimate:
    """The fullest rank at its peak, in bytes. The first five add up to the total."""

    weights: int
    gradients: int
    optimizer: int
    activations: int | None  # None if the model cannot be traced
    buffers: int
    total: int
    host: int
    host_at_start: int = 0  # for a GPU rank that builds the whole model before it moves it


class Estimator:
    """For one model and one optimizer."""

    def __init__(self, empty: EmptyModel, config: Config) -> None:
        self.empty, self.config, self.model = empty, config, empty.model
        self.ranks, self.device = empty.job.num_processes, empty.job.device
        self.group = group_size_of(config.sharding.group_size, self.ranks)
        self.half = config.precision == "bf16_weights"
        self.params = dict(self.model.named_parameters())
        names = {p: name for name, p in self.params.items()}
        groups = {names[p]: g for g in build.groups(config, self.model) for p in g["params"]}
        self.cost = OptimizerCost(build.optimizer_factory(config), groups, self.device)
        # As forward and backward see them.
        self.sizes = {
            name: nbytes(p) // (2 if self.half and p.dtype == torch.float32 else 1)
            for name, p in self.params.items()
        }
        self.trained = {name: self.sizes[name] for name in groups}
        self.blocks = find_blocks(self.model, config.sharding.blocks)
        homes = parameter_homes(self.model, self.blocks)
        self.homes = {None: None} | {name: homes[id(p)] for name, p in self.params.items()}
        self.plan, self.state = functools.cache(self._plan), functools.cache(self._state)

    def refusal(self, name: str) -> str | None:
        """Why a strategy cannot run this experiment."""
        needs = build.needs(self.config, self.device, self.model)._replace(
            offload=False, replicas=self.ranks // self.group
        )
        splits = name != "ddp" and self.ranks > 1
        reason = strategy(Layout(name, 1).strategy).refusal(needs)
        return reason or (self.cost.splitting_refusal if splits else None)

    def passes(self, layout: Layout) -> int:
        """Micro-batches for each rank in an update, stand-ins included."""
        return math.ceil(self.config.trainer.batch_size / layout.micro_batch_size / self.ranks)

    def exchanged(self, layout: Layout) -> int:
        """The bytes that a rank sends in an update."""
        passes, trained = self.passes(layout), sum(self.trained.values())
        group = self.ranks if layout.name == "ddp" else self.group
        in_fp32 = trained * (2 if self.half else 1)
        if layout.name == "fsdp":  # the root stays gathered for backward
            again = sum(size for name, size in self.sizes.items() if self.homes[name])
            whole = passes * (sum(self.sizes.values()) + again + in_fp32)
            in_fp32 *= passes  # it crosses the groups in every pass
        else:
            plan = self.plan(layout.stage) if layout.stage else None
            gathered = [s.name for c in plan.chunks if c.block for s in c.slots] if plan else []
            reduced = in_fp32 if plan and plan.widens and not self.config.exact else trained
            whole = reduced * (passes if layout.stage in (2, 3) or self.config.exact else 1)
            whole += trained - sum(self.trained.get(name, 0) for name in gathered)
            whole += 2 * passes * sum(self.sizes[name] for name in gathered)
        replicas = self.ranks // group
        return whole * (group - 1) // group + 2 * in_fp32 * (replicas - 1) // self.ranks

    def estimate(self, layout: Layout) -> Estimate:
        trace = self.empty.trace(layout.micro_batch_size, layout.recompute)
        return self.with_trace(layout, trace)

    def with_trace(self, layout: Layout, traced: Trace | None) -> Estimate:
        if self.config.exact and layout.stage == 1:  # it too exchanges every micro-batch
            layout = layout._replace(name="zero2")
        state, passes = self.state(layout.name, layout.offload), self.passes(layout)
        trace = traced or Trace([Moment(n, self.trained[n], 0, 0) for n in reversed(self.trained)])
        standing = state.gathered + state.received + nbytes(list(self.model.buffers()))
        if layout.stage and self.device == "cpu":
            plan = self.plan(layout.stage)
            standing += max([0, *(c.nbytes for c in plan.chunks if c.nbytes <= plan.anchor_bytes)])
        buckets = state.gradients if layout.name == "ddp" and self.ranks > 1 else 0
        if self.config.exact and layout.name == "ddp":  # stage 2's buffers, in place of buckets
            buckets, standing = 0, standing + self.plan(2).memory().buffers
        if passes > 1:
            standing += buckets  # accumulated gradients lie beside them
        inputs = trace.inputs * (passes if self.device == "cpu" else 1)
        rising = max(
            self._pass_peak(layout, state, trace) + inputs,
            state.gradients + state.scratch + 2 * inputs,  # the next batch is loaded by then
            trace.evaluation + buckets + inputs,
        )
        start, on_host, saved = self._start(layout), self.device == "cpu", self._background_copy()
        standing += saved * on_host
        peak = max(state.weights + state.optimizer + standing + rising, start * on_host)
        # Gradients fill the room that activations leave, and that room is counted once.
        highest = max(moment.peak for moment in trace.moments) + inputs
        activations = min(highest, peak - state.owned - standing) if traced else None
        total = int(peak * (1 + MARGIN))
        parts = state.weights, state.gradients, state.optimizer, activations
        buffers = total - state.owned - (activations or 0)
        host = state.host + (0 if on_host else saved)
        return Estimate(*parts, buffers, total, host, 0 if on_host else start)

    def _background_copy(self) -> int:
        """A rank's share of a checkpoint, which stays in host memory between saves."""
        if not self.config.checkpoint.background:
            return 0
        whole = self.state("ddp", False)
        sizes = [nbytes(p) for p in self.params.values()]
        rounding = sum(map(_pinned, sizes)) / sum(sizes) if self.device == "cuda" else 1
        return int((whole.weights + whole.optimizer) * rounding) // self.ranks

    def _pass_peak(self, layout: Layout, state: State, trace: Trace) -> int:
        model = self.sizes, self.trained, self.homes
        ranks = self.ranks if layout.name == "ddp" else self.group
        one = Pass(trace.moments, *model, state.gradients, ranks, self.passes(layout) > 1)
        if layout.name == "fsdp":
            return max(one.fsdp(gloo=self.device == "cpu", widening=2 if self.half else 1))
        if self.config.exact and layout.name == "ddp":  # it sums its gradients as stage 2 does
            return max(replace(one, gradients=state.gradients // self.ranks).zero(self.plan(2)))
        return max(
            one.zero(self.plan(layout.stage), self.config.exact) if layout.stage else one.ddp()
        )

    def _plan(self, stage: int) -> ChunkPlan:
        return search_chunks(
            self.model,
            self.group,
            stage=stage,
            chunk_size=self.config.sharding.chunk_size or "auto",
            whole_tensors=self.cost.whole,
            blocks=self.config.sharding.blocks,
            param_dtype=torch.bfloat16 if self.half else None,
            backend="gloo" if self.device == "cpu" else "nccl",
            exact=self.config.exact,
        )

    def _state(self, name: str, offload: bool) -> State:
        if stage := Layout(name, 1).stage:
            # Cut tensors are shared evenly; whole ones are not.
            ranks = range(self.group) if self.cost.whole else {0, self.group - 1}
            states = [self._zero_state(self.plan(stage), rank, offload) for rank in ranks]
            # One rank may be the fullest in a pass, and another in the optimizer's step.
            passing = max(states, key=lambda state: state.owned + state.received)
            stepping = max(state.owned + state.received + state.scratch for state in states)
            return replace(passing, scratch=stepping - passing.owned - passing.received)
        parts = self.group if name == "fsdp" else 1  # it pads all ranks' rows to the first's
        pieces = {n: p[: -(-len(p) // parts)] if p.ndim else p for n, p in self.params.items()}
        stepped = {name: pieces[name] for name in self.trained}
        return State(nbytes(pieces), nbytes(stepped), *self._stepping(stepped))

    def _zero_state(self, plan: ChunkPlan, rank: int, offload: bool) -> State:
        memory, stepped = plan.memory(rank, offload), {}
        chunked = {slot.name for spec in plan.chunks for slot in spec.slots}
        weights = memory.weights + sum(self.sizes[name] for name in self.sizes.keys() - chunked)
        for name, (_, numel) in plan.owned(rank).items():
            p = self.params[name]
            shape = p.shape if numel == p.numel() else (numel,)
            master = torch.promote_types(p.dtype, torch.float32)
            stepped[name] = torch.empty(shape, dtype=master, device="meta")
        optimizer, scratch = self._stepping(stepped)
        optimizer, pool = optimizer + memory.masters, _pool(plan, rank)
        if offload and self.device != "cpu":  # the gradients are copied there for the step
            trained = (spec for spec in plan.chunks if spec.trainable)
            ranges = [
                (s.bounds[rank + 1] - s.bounds[rank]) * s.master_dtype.itemsize for s in trained
            ]
            host = optimizer - memory.masters + scratch + 2 * sum(map(_pinned, ranges))
            return State(weights, memory.gradients, 0, 0, *pool, host)
        return State(weights, memory.gradients, optimizer, scratch, *pool)

    def _stepping(self, stepped: dict[str, Tensor]) -> tuple[int, int]:
        state, scratch = self.cost.of(stepped)
        if self.cost.schedule_free:  # its average, and a copy of the weights while that is read
            return state + nbytes(stepped), max(scratch, nbytes(stepped))
        return state + nbytes(stepped) * (self.config.trainer.ema_decay is not None), scratch

    def _start(self, layout: Layout) -> int:
        """A model is built whole on the host, unless it can be filled one module at a time."""
        if layout.name in ("zero3", "fsdp") and self.empty.can_be_filled:
            return 0
        return nbytes(self.params) + max(map(nbytes, self.params.values()))


def _pinned(size: int) -> int:
    """torch rounds each block of pinned host memory up to a power of two."""
    return size and 1 << (size - 1).bit_length()


def _pool(plan: ChunkPlan, rank: int) -> tuple[int, int]:
    """ZeRO's buffers between passes: for gathered blocks, and for what peers send over gloo."""
    memory, native = plan.memory(rank), replace(plan, backend="nccl").memory(rank)
    gathered = native.pooled
    if plan.backend != "gloo" or plan.world_size == 1:
        return gathered, 0
    # The pool keeps some of each size that it has seen, up to an allowance.
    blocks: Counter[str | None] = Counter()
    received = {0}
    for chunk in plan.chunks:
        blocks[chunk.block] += chunk.nbytes * (chunk.block is not None)
        own = (chunk.bounds[rank + 1] - chunk.bounds[rank]) * chunk.dtype.itemsize
        received.add(own * (plan.world_size - 1) * chunk.trainable)
    return (
        max(gathered, min(sum(set(blocks.values())), gathered + memory.pooled)),
        max(memory.pooled - native.pooled, min(sum(received), max(received) + memory.pooled)),
    )
