"""Small passes that find a mistake before it costs a run. They leave no trace in the result.

Every rank makes them together, on the same samples.
"""

import contextlib
import copy
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from isotrain.config import Config
from isotrain.errors import UserError
from isotrain.training.batches import MicroBatch
from isotrain.training.contract import batch_losses, hook
from isotrain.training.coupling import for_batch_loss
from isotrain.training.evaluation import Shares, eval_mode, measure
from isotrain.training.norms import uses_batch_statistics
from isotrain.training.passes import Passes
from isotrain.training.rows import rows_of
from isotrain.training.seeds import generator_states, generators_restored, reseed
from isotrain.training.sums import SAMPLES, Totals, add_to, count
from isotrain.zero.torch_internals import TorchDispatchMode, buffer_slots

_TORCHS_OWN = frozenset(vars(nn.Module()))
_SMALL = 8  # samples


@contextlib.contextmanager
def without_trace(model: nn.Module) -> Iterator[None]:
    """No gradients and no compiling. Afterwards attributes, buffers and generators are back."""
    with (
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        generators_restored(),
        contextlib.ExitStack() as undo,
    ):
        for module in (m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)):
            own = {key: value for key, value in vars(module).items() if key not in _TORCHS_OWN}
            lists = (value for value in own.values() if type(value) in (list, dict, set))
            for held in (vars(module), *lists):
                undo.callback(_refill, held, copy.copy(held))
            vars(module).update(_clones(own))
            slots = buffer_slots(module)
            undo.callback(_refill, slots, dict(slots))
            slots.update(_clones(slots))
        yield


def _clones(values: Any) -> dict[str, torch.Tensor]:
    return {name: value.clone() for name, value in values.items() if type(value) is torch.Tensor}


def _refill(held: Any, before: Any) -> None:
    held.clear()
    held.extend(before) if isinstance(held, list) else held.update(before)


def try_validation(
    passes: Passes, config: Config, sets: Callable[[int | None], Mapping[str, Shares]]
) -> None:
    """`sets(n)` are the validation sets, cut down to `n` samples."""

    def attempt(most: int | None) -> None:
        with without_trace(passes.model), eval_mode(passes):
            measure(passes, config, sets(most), "val", warns=False)

    with contextlib.suppress(Exception):
        return attempt(min(_SMALL, config.trainer.micro_batch_size))
    try:
        attempt(None)  # a metric such as AUC may need more than one batch
    except Exception as error:
        error.add_note("This is from a trial of the validation, before the update.")
        raise


def refuse_means(passes: Passes, config: Config, data: Any) -> None:
    for phase in _phases(config):
        _refuse_mean(passes, config, data, phase)


def _refuse_mean(passes: Passes, config: Config, data: Any, phase: str | None) -> None:
    """Cut a micro-batch in two, as `verify` does. The scalar outputs must stay as they are."""
    if getattr(passes.model, "couples_samples", False):
        return
    trainer = config.trainer
    size = min(max(2, min(trainer.micro_batch_size, _SMALL)), len(data.train))
    whole, half = [range(size)], math.ceil(size / 2)
    halves = [range(half), range(half, size)]
    rounding = 10 * config.loss_tolerance
    # Noise and batch statistics follow the micro-batch by design, but eval mode may have neither.
    for mode in (contextlib.nullcontext(), eval_mode(passes)):
        with without_trace(passes.model), mode:
            if uses_batch_statistics(passes.model):
                continue
            scalars = functools.partial(_losses, passes, data, phase=phase, metrics=True)
            one, two = scalars(whole), scalars(halves)
            if not (differing := _following_the_cut(one, two, size, rounding)):
                return
            if (one, two) != (scalars(whole, seed=1), scalars(halves, seed=1)):
                continue
        name = differing[0]
        raise UserError(
            f"{type(passes.model).__name__}'s '{name}' follows the micro-batch size: it is "
            f"{one[name]:.4g} for {size} samples in one pass, and {two[name]:.4g} in two.\n"
            f"Return a sum, not a mean, as in {{'{name}': mean * len(targets)}}. "
            "It is divided by the global batch's samples, or by what `counts` says. If samples "
            "interact on purpose, use batch_loss, or set couples_samples = True on the model."
        )


def _following_the_cut(
    one: dict[str, float], two: dict[str, float], samples: int, rounding: float
) -> list[str]:
    """The losses that differ beyond rounding, or else the metrics that double as a mean does."""
    gaps = {name: two[name] - one[name] for name in sorted(one.keys() & two.keys())}
    terms = [name for name in gaps if name.startswith("loss")]
    if abs(sum(gaps[n] for n in terms)) > rounding * sum(abs(one[n]) for n in terms) + 1e-6:
        terms = [name for name in terms if abs(gaps[name]) > 0.02 * abs(one[name])]
    else:
        terms = []
    return terms or [
        name
        for name, gap in gaps.items()
        if abs(one[name]) > 1e-6 and 0.5 < gap / one[name] < 1.5
        # In 16 bits, rounding can turn one right answer into two.
        if rounding < 1e-3 or not float(one[name] * samples).is_integer()
    ]


def micro_batch_matters(passes: Passes, config: Config, data: Any) -> bool:
    """Whether another size is another experiment, as with noise or batch statistics."""
    if uses_batch_statistics(passes.model) or getattr(passes.model, "couples_samples", False):
        return True
    device, matters = passes.ranks.device, False
    with without_trace(passes.model):
        for phase in _phases(config):
            one, other = (_losses(passes, data, _first_two(data), phase, seed) for seed in (1, 0))
            # Noise may not reach the loss yet, as LoRA's dropout does not while B is zero.
            after = generator_states(device)
            reseed(0, device=device)  # as the last pass began
            matters |= one != other or after != generator_states(device)
    return matters


def refuse_collectives(passes: Passes, config: Config, data: Any) -> None:
    """A collective in `forward` joins the micro-batches that happen to run side by side."""
    if passes.ranks.size == 1:
        return
    with without_trace(passes.model), _CollectiveFinder() as finder:
        for phase in _phases(config):
            _losses(passes, data, _first_two(data), phase)
    if found := next(filter(None, passes.ranks.gather(finder.found)), None):
        raise UserError(
            f"The forward pass calls torch.distributed at {found}, so its result would follow the "
            "layout. Return the loss as a sum and its divisor from `counts`, which is added up "
            "over the global batch. For other samples' outputs, use batch_loss."
        )


class _CollectiveFinder(TorchDispatchMode):
    found: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame = sys._getframe(1) if "c10d" in func.namespace else None
        while frame and (module := frame.f_globals.get("__name__", "")).startswith("torch."):
            of_strategy = module.startswith(("torch.distributed.fsdp", "torch.distributed.tensor"))
            frame = None if of_strategy else frame.f_back
        if frame and not module.startswith("isotrain."):
            self.found = self.found or f"{frame.f_code.co_filename}:{frame.f_lineno}"
        return func(*args, **(kwargs or {}))


def fixed_batch_losses(
    passes: Passes, data: Any, phases: Sequence[str | None] = ()
) -> dict[str, float]:
    """The loss terms of the first few training samples, which tell whether code computes the same.

    Those under "train/" have the device's own noise. A mode that cannot run is left out.
    """
    found: dict[str, float] = {}
    size = min(_SMALL, len(data.train))
    samples = [range(i, min(i + 2, size)) for i in range(0, size, 2)]  # in pairs, to fit anywhere
    with without_trace(passes.model):
        for phase in phases or [None]:
            losses = _losses(passes, data, samples, phase, couples=True)
            found |= {"/".join(filter(None, ("train", phase, n))): x for n, x in losses.items()}
    with without_trace(passes.model), eval_mode(passes):
        losses = _losses(passes, data, samples, None, couples=True)
    return passes.ranks.gather(found | {f"eval/{name}": x for name, x in losses.items()})[0]


def _first_two(data: Any) -> list[range]:
    return [range(min(2, len(data.train)))]


def _phases(config: Config) -> Sequence[str | None]:
    return [phase.name for phase in config.trainer.phases] or [None]


def _losses(
    passes: Passes,
    data: Any,
    cut: list[range],
    phase: str | None,
    seed: int = 0,
    couples: bool = False,
    metrics: bool = False,
) -> dict[str, float]:
    """The loss terms, or all scalars, of these training samples. Empty if they cannot run so."""
    sums: Totals = {}
    counts: Totals = {}
    passes.phase = phase
    try:
        for indices in cut:
            with passes.failing_together():
                samples = []
                for index in indices:
                    reseed("sample", index)
                    samples.append(data.train[index])
                reseed("collate", seed)
                micro = MicroBatch(data.collate(samples), len(samples), seed)
            with passes.failing_together():
                outputs = passes.forward(passes.model, micro := passes.prepare(micro))
                own = count(passes.model, micro)
                if couples and hook(passes.model, "batch_loss") and (rows := rows_of(outputs)):
                    with passes.sharded.in_hook(), passes.autocast:
                        whole = batch_losses(
                            passes.model, for_batch_loss(rows, passes.ranks.device)
                        )
                    outputs, own = outputs | whole, own | dict.fromkeys(whole, 1)
            wanted = (n for n, x in outputs.items() if not x.ndim and (metrics or n[:4] == "loss"))
            add_to(sums, ((name, outputs[name]) for name in wanted), exact=False)
            add_to(counts, own.items(), exact=False)
    except Exception:  # a real fault shows again in the update
        return {}
    finally:
        passes.phase = None
    losses = {name: x / (counts.get(name, counts[SAMPLES]) or 1) for name, x in sums.items()}
    return passes.ranks.gather(losses)[0]  # all ranks must draw the same conclusions
