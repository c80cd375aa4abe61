"""Decide what `auto` left open, and refuse a run that cannot fit."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from isotrain import build
from isotrain.commands.planning.empty_model import EmptyModel
from isotrain.commands.planning.estimate import NAMES, Estimate, Estimator, Layout
from isotrain.commands.planning.limit import host_limit, rank_limit, return_freed_memory
from isotrain.config import Config
from isotrain.errors import UserError
from isotrain.launch.failures import memory_advice
from isotrain.runs.job import Job
from isotrain.sharding import strategy
from isotrain.zero import format_size

log = logging.getLogger(__name__)

# FLOPs, and bytes of memory, of exchange and to the host, in a second. Only the ratios matter.
_RATES = {"cpu": (5e10, 1e10, 1e9, 1e10), "gpu": (2e14, 1e12, 5e10, 1e10)}
_SECONDS_PER_TENSOR = 1e-4  # launching the kernels around one parameter, in each pass


class DoesNotFit(UserError):
    """Says the least that is needed, what there is, and what would help."""


class Chooser:
    def __init__(self, job: Job) -> None:
        self.job, self.config = job, job.config
        self.empty, self.limit = EmptyModel(job), rank_limit(job)
        self.passed_over: list[str] = []  # optimizers, each with the reason

    def estimators(self) -> Iterator[Estimator]:
        """For the optimizer, or for each candidate in turn."""
        if "candidates" not in self.config.optimizer:
            yield Estimator(self.empty, self.config)
            return
        any_strategy = replace(self.config.sharding, strategy="auto")
        for name, node in self.config.optimizer["options"].items():
            choices = self.config.choices | {"optimizer": name}
            config = replace(self.config, optimizer=node, choices=choices)
            try:
                build.check_spelling(replace(config, sharding=any_strategy))
                estimator = Estimator(self.empty, config)
            except UserError as error:
                if not isinstance(missing := error.__context__, ModuleNotFoundError):
                    raise
                self.passed_over.append(f"{name} needs {missing.name}, which is not installed")
            else:
                yield estimator

    def choose(self, any_layout: bool) -> tuple[Estimator, Layout]:
        """The first optimizer for which a layout fits, and the fastest such layout."""
        needs, fixed = [], self.configured()
        for estimator in self.estimators():
            name = estimator.config.choices["optimizer"]
            if not any_layout and (reason := estimator.refusal(fixed.name)):
                self.passed_over.append(f"{name}: {fixed.name} {reason}")
                continue
            layouts = self.layouts(estimator) if any_layout else [fixed]
            if layout := self.first_fit(estimator, layouts):
                return estimator, layout
            smallest = min(layout.micro_batch_size for layout in layouts)
            lean = {x: estimator.estimate(x) for x in layouts if x.micro_batch_size == smallest}
            leanest = min(lean, key=lambda x: lean[x].total)
            needs.append((lean[leanest], name, leanest))
            self.passed_over.append(f"{name} needs {format_size(needs[-1][0].total)}")
        if not needs:
            raise UserError(f"None of optimizer.candidates can run: {'; '.join(self.passed_over)}.")
        raise self._refusal(*min(needs, key=lambda need: need[0].total), any_layout)

    def configured(self) -> Layout:
        sharding, trainer = self.config.sharding, self.config.trainer
        zero = (name := built_in_strategy(sharding.strategy)) == "zero"
        name = f"zero{sharding.stage}" if zero else name
        size = min(trainer.micro_batch_size, trainer.batch_size, len(self.job.data.train))
        return Layout(name, size, trainer.activation_checkpointing, zero and bool(sharding.offload))

    def layouts(self, estimator: Estimator) -> list[Layout]:
        """All that leave the experiment as it is, fastest first."""
        asked = self.configured().micro_batch_size
        samples = min(self.config.trainer.batch_size, len(self.job.data.train))
        share = math.ceil(samples / self.job.num_processes)
        halves = {math.ceil(share / 2**n) for n in range(share.bit_length() + 1)}
        sizes = {asked} if self.config.exact or self.empty.survey[1] else {asked, *halves}
        names = [name for name in NAMES if not estimator.refusal(name)]
        recompute = {False, bool(estimator.blocks)}
        layouts = [Layout(*parts) for parts in itertools.product(names, sizes, recompute)]
        if self.job.device == "cuda" and not self.config.exact:  # elsewhere the host is the device
            layouts += [layout._replace(offload=True) for layout in layouts if layout.stage]

        def order(layout: Layout) -> tuple:
            # A gain of a percent or two is no reason to leave the micro-batch size that was set.
            speed = round(math.log(self._seconds(estimator, layout)) / 0.03)
            change = abs(math.log(layout.micro_batch_size / asked))
            return speed, layout.offload, layout.recompute, change, NAMES.index(layout.name)

        return sorted(layouts, key=order)

    def first_fit(self, estimator: Estimator, layouts: list[Layout]) -> Layout | None:
        unknown = {}
        for layout in layouts:
            if self._least(estimator, layout) <= self.limit:
                estimate = estimator.estimate(layout)
                fits = self.fits(estimate)
                # Where activations are unknown, half of the room is left to them.
                if fits or (fits is None and estimate.total <= self.limit / 2):
                    return layout
                if fits is None:
                    unknown[layout] = estimate.total, not layout.recompute
        return min(unknown, key=unknown.__getitem__, default=None)

    def fits(self, estimate: Estimate) -> bool | None:
        """None if that depends on activations which are unknown."""
        if estimate.total > self.limit or (estimate.host and estimate.host > self._host_room):
            return False
        if self._too_large_to_build(estimate):
            return False
        return None if estimate.activations is None else True

    def _too_large_to_build(self, estimate: Estimate) -> bool:
        """A machine without GPUs plans for another one, whose host memory is unknown."""
        here = estimate.host_at_start and torch.cuda.device_count()
        return bool(here) and estimate.host_at_start > self._host_room

    @functools.cached_property
    def _host_room(self) -> int:
        return host_limit(self.job)

    def _least(self, estimator: Estimator, layout: Layout) -> int:
        """A lower bound that takes no new trace: half the samples need at least half the room."""
        bounds = [
            trace.scaled(min(layout.micro_batch_size / size, 1))
            for (size, recompute), trace in self.empty.traces.items()
            if trace and recompute == layout.recompute
        ]
        owned = estimator.state(layout.name, layout.offload).owned
        return max([owned, *(estimator.with_trace(layout, bound).total for bound in bounds)])

    def _seconds(self, estimator: Estimator, layout: Layout) -> float:
        flops, memory, link, host = _RATES["cpu" if self.job.device == "cpu" else "gpu"]
        work = self.empty.survey[0] * layout.micro_batch_size / flops
        work += sum(estimator.sizes.values()) / memory + len(estimator.sizes) * _SECONDS_PER_TENSOR
        seconds = estimator.passes(layout) * work * (4 if layout.recompute else 3)
        if layout.offload:
            seconds += 2 * estimator.state(layout.name, True).host / host
        return seconds + estimator.exchanged(layout) / link

    def _refusal(self, need: Estimate, name: Any, layout: Layout, any_layout: bool) -> DoesNotFit:
        verdict = "Nothing fits" if any_layout else "This layout does not fit"
        if need.total <= self.limit and self._too_large_to_build(need):
            return DoesNotFit(
                f"{verdict}: each rank builds the whole model on the host, which takes "
                f"{format_size(need.host_at_start)}, and its share of the free host memory is "
                f"{format_size(self._host_room)}. Use fewer ranks on a host, or give the model an "
                "init_weights(module) and use sharding=zero sharding.stage=3."
            )
        source = "free" if self.config.memory_limit is None else "allowed by memory_limit"
        host = f" and {format_size(need.host)} on the host" if need.host else ""
        tried = {
            "sharding=auto": any_layout,
            "a smaller trainer.micro_batch_size": layout.micro_batch_size == 1,
            "precision=bf16_weights": self.config.precision == "bf16_weights",
            "optimizer=auto": "candidates" in self.config.optimizer,
        }
        reason = self.empty.survey[1]
        caveat = f"\nA smaller micro-batch may be another experiment: {reason}." * bool(reason)
        return DoesNotFit(
            f"{verdict}: a rank needs at least {format_size(need.total)}{host}, and "
            f"{format_size(self.limit)} is {source}.\n"
            f"That is with optimizer={name} {' '.join(layout.overrides())}\n"
            + memory_advice([remedy for remedy in tried if tried[remedy]])
            + caveat
        )

    def explain(self, estimator: Estimator, layout: Layout) -> str:
        need = estimator.estimate(layout)
        room = f"{format_size(need.total)} of {format_size(self.limit)} per rank"
        if need.activations is None:
            return f"its state takes {room}, and activations are unknown"
        fastest = self.layouts(estimator)[0]
        why = "the fastest layout" if layout == fastest else "faster layouts do not fit"
        reason = "exact=true" if self.config.exact else self.empty.survey[1]
        return f"{why}; {room}" + (f"; the micro-batch size stays ({reason})" if reason else "")


@functools.cache  # so that it warns once
def built_in_strategy(name: str) -> str:
    """A fork's own strategy is planned as the built-in one that it inherits from."""
    built_in = ("ddp", "zero", "fsdp")
    if name in (*built_in, "auto"):
        return name
    for base in strategy(name).__mro__:
        if (module := base.__module__.rpartition(".")[2]) in built_in:
            log.warning(f"sharding={name} is planned as {module}, whose memory may differ.")
            return module
    raise UserError(f"sharding={name} cannot be planned. Use a built-in one, or no memory_limit.")


def resolve_auto(job: Job) -> None:
    """Fill in the job's config, and say in its notes what was chosen."""
    chooser, config = Chooser(job), job.config
    any_layout = config.sharding.strategy == "auto"
    estimator, layout = chooser.choose(any_layout)
    if "candidates" in config.optimizer:
        why = "; ".join([f"the first that fits {format_size(chooser.limit)}", *chooser.passed_over])
        job.notes.append(f"optimizer=auto chose {estimator.config.choices['optimizer']}: {why}.")
    if any_layout:
        chosen = " ".join(layout.overrides())
        job.notes.append(f"sharding=auto chose {chosen}: {chooser.explain(estimator, layout)}.")
        _apply(layout, config)
    if failure := chooser.empty.failure:
        job.notes.append(f"The model cannot be traced, so it may not fit after all ({failure}).")
    if cause := chooser.empty.left_out:
        job.notes.append(f"Evaluation could not be traced, so it may not fit after all ({cause}).")
    if job.device == "cpu" and estimator.estimate(layout).total > chooser.limit / 4:
        return_freed_memory()
    config.optimizer, config.choices = estimator.config.optimizer, estimator.config.choices


def _apply(layout: Layout, config: Config) -> None:
    chunk_size = config.sharding.chunk_size or "auto"
    stage: Any = layout.stage
    unset: Any = {"chunk_size": None, "offload": None}
    config.sharding = replace(config.sharding, strategy=layout.strategy, stage=stage, **unset)
    if stage:
        config.sharding.chunk_size, config.sharding.offload = chunk_size, layout.offload
    config.trainer.micro_batch_size = layout.micro_batch_size
    config.trainer.activation_checkpointing = layout.recompute
