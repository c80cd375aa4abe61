"""One evaluation: the validation sets, the model's `metrics` and `on_evaluation`, and a text."""

import contextlib
import functools
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device

from isotrain.config import Config
from isotrain.errors import UserError
from isotrain.launch import watchdog
from isotrain.training.batches import MicroBatch
from isotrain.training.buffers import Buffers, on_copies
from isotrain.training.contract import batch_losses, hook
from isotrain.training.coupling import for_batch_loss
from isotrain.training.generation import generate
from isotrain.training.passes import Passes
from isotrain.training.reports import Media, to_loggable
from isotrain.training.rows import Rows, copied, cut, join, rows_of
from isotrain.training.seeds import reseed
from isotrain.training.sums import Totals, add_to, count, means
from isotrain.zero.torch_internals import version

log = logging.getLogger(__name__)

Shares = Iterable[list[MicroBatch]]  # this rank's part of a data set, one micro-batch at a time
Report = dict[str, float | Media]
Update = tuple[int, tuple, dict]  # of a metric object: its number, and the arguments


class Evaluation(NamedTuple):
    metrics: dict[str, float]  # the same on every rank
    media: dict[str, Media]


class MetricObjects:
    """A model's torchmetrics objects, which see each sample once and in order on any layout.

    The calls that a forward pass makes on them are recorded. Every rank then makes all ranks'
    calls. Merging their states instead would round differently on each layout.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        library = sys.modules.get("torchmetrics")  # not imported, so the model holds none
        kinds: Any = (library.Metric, library.MetricCollection) if library else ()
        parts = list(model.modules()) if library else []
        for held in [value for part in parts for value in vars(part).values()]:
            if isinstance(held, list | tuple | dict):  # on a CPU, plain containers work too
                items = held.values() if isinstance(held, dict) else held
                parts += [part for x in items if isinstance(x, kinds) for part in x.modules()]
        self.objects: list[Any] = list({id(p): p for p in parts if isinstance(p, kinds)}.values())
        for metric in self.objects:
            metric.distributed_available_fn = bool  # false, so it never syncs

    def reset(self) -> None:
        for metric in self.objects:
            metric.reset()

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Update]]:
        updates: list[Update] = []

        def record(number: int, /, *arguments: Any, **named: Any) -> None:
            updates.append(copied((number, arguments, named), "cpu"))

        with contextlib.ExitStack() as undo:
            for number, metric in enumerate(self.objects):
                own = vars(metric)
                for name in ("update", "forward"):
                    if name in own:
                        undo.callback(own.update, {name: own[name]})
                    else:
                        undo.callback(own.pop, name)
                    own[name] = functools.partial(record, number)
            yield updates

    def replay(self, passes: Passes, updates: list[Update]) -> None:
        # FID holds a network, which may be sharded.
        has_weights = any(True for metric in self.objects for _ in metric.parameters())
        with passes.sharded.in_hook() if has_weights else contextlib.nullcontext(), passes.autocast:
            for number, arguments, named in send_to_device(updates, passes.ranks.device):
                self.objects[number].update(*arguments, **named)


@contextlib.contextmanager
def _refusing_empty_metrics() -> Iterator[None]:
    """torchmetrics only warns of a `compute` with no `update`, and gives 0."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The ``compute`` method of metric")
        try:
            yield
        except UserWarning as warning:
            if not (found := re.match(r"The ``compute`` method of metric (\w+)", str(warning))):
                raise
            raise UserError(
                f"The model computes a {found[1]} that validation never updated. For a training "
                "metric, return a sum from `forward`, as in docs/lightning.md."
            ) from None


@torch.no_grad()
def evaluate(
    passes: Passes,
    config: Config,
    step: int,
    sets: Mapping[str, Shares],
    data: Any = None,
    split: str = "val",
    buffers: Buffers | None = None,
) -> Evaluation:
    """A lone set has the name "". With the run's `data`, a text sample is generated too."""
    with eval_mode(passes):
        with buffers.watching(training=False) if buffers else contextlib.nullcontext():
            report = measure(passes, config, sets, split)
        # It does not read the sets, so what it finds is no result on the test split.
        if split == "val" and (method := hook(passes.model, "on_evaluation")):
            # Not by the step, so that pictures from one evaluation to the next show the same noise.
            reseed("on_evaluation", config.seed, device=passes.ranks.device)
            with passes.failing_together(), passes.sharded.in_hook(), passes.autocast:
                with _refusing_empty_metrics():
                    shown = method(step)
                found = to_loggable(shown, "on_evaluation", matrices_are_images=True)
            if taken := sorted(found.keys() & report.keys()):
                raise UserError(f"on_evaluation returns '{taken[0]}', which is a metric already.")
            report |= found
        MetricObjects(passes.model).reset()
        samples = config.trainer.sample_tokens and data and can_sample(passes.model, data)
        if samples and _can_encode(data.tokenizer, config.trainer.sample_prompt):
            report.setdefault("sample", _sample(passes, config, data))
    metrics = {f"{split}/{name}": x for name, x in report.items() if isinstance(x, float)}
    media = {name: item for name, item in report.items() if not isinstance(item, float)}
    # Rank 0's numbers count, because all ranks must draw the same conclusions from them.
    return Evaluation(passes.ranks.gather(metrics)[0], media)


@contextlib.contextmanager
def eval_mode(passes: Passes) -> Iterator[None]:
    """RWKV scales its weights down in its first pass in eval mode, and up again in its first in
    training mode. A save or a swap of the EMA must not come in between.
    """
    model = passes.model.eval()
    versions = list(map(version, model.parameters()))
    try:
        yield
    finally:
        passes.train_mode()
        written = versions != list(map(version, model.parameters()))
        if passes.ranks.sum({"#written": written})["#written"] and passes.latest is not None:
            with on_copies(model), torch.enable_grad():
                passes.forward(model, passes.latest)
            passes.sharded.keep_edits()


def measure(
    passes: Passes, config: Config, sets: Mapping[str, Shares], split: str, warns: bool = True
) -> Report:
    """Every sample counts once. Named sets are measured one by one, and their sums pooled."""
    report: Report = {}
    pooled: tuple[Totals, Totals] = {}, {}
    whole_set, couples = hook(passes.model, "metrics"), hook(passes.model, "batch_loss")
    objects = MetricObjects(passes.model)
    for name, shares in sets.items():
        sums: Totals = {}
        counts: Totals = {}
        rows: list[Rows] = []
        groups = _Groups(passes, config.trainer.batch_size)
        objects.reset()
        for samples, outputs, own, updates in _outputs(passes, iter(shares), objects):
            if samples:
                add_to(counts, own.items(), passes.exact)
                add_to(sums, ((n, out) for n, out in outputs.items() if not out.ndim), passes.exact)
            if not (whole_set or couples or objects.objects):
                continue
            mine = {n: out.to("cpu", copy=True) for n, out in rows_of(outputs).items()}
            parts = [part for part in passes.ranks.gather((samples, mine, updates)) if part[0]]
            rows += [part[1] for part in parts if whole_set and part[1]]
            with passes.failing_together():
                objects.replay(passes, [update for part in parts for update in part[2]])
                for size, part, _ in parts if couples else ():
                    groups.add(part, size)
        groups.finish()
        sums, counts = passes.tally.add_up(sums), passes.tally.add_up(counts)
        sums, counts = sums | groups.sums, counts | groups.counts
        found: Report = {**means(sums, counts, passes.has_phases)}
        if warns and {counts.get(term) for term in sums if term.startswith("loss")} == {0}:
            which = f"The {'validation' if split == 'val' else split} set {name}".strip()
            _warn_once(f"{which} has no target that counts, so it has no loss. Are all masked?")
        if whole_set:
            with passes.failing_together(), passes.sharded.in_hook(), _refusing_empty_metrics():
                found |= to_loggable(whole_set(join(rows)), "metrics", matrices_are_images=False)
        report |= {f"{name}/{key}".lstrip("/"): value for key, value in found.items()}
        for totals, of_set in zip(pooled, (sums, counts), strict=True):
            add_to(totals, of_set.items(), exact=False)
    return {**means(*pooled, passes.has_phases), **report} if sets else {}


def with_gradients_if_needed(attempt: Callable[[], Any]) -> Any:
    """A model that differentiates in its forward pass, as for a PDE, fails without a graph."""
    try:
        return attempt()
    except Exception as error:  # another rank's arrives as a failure of the run
        if "does not require grad" not in str(error):
            raise
    with torch.enable_grad():
        return attempt()


def _outputs(
    passes: Passes, shares: Iterator[list[MicroBatch]], objects: MetricObjects
) -> Iterator[tuple[int, Rows, dict[str, Any], list[Update]]]:
    """Of each micro-batch: its size, outputs, counts and calls on metric objects.

    An error on one rank is raised on all.
    """

    def run(micro: MicroBatch) -> tuple[int, Rows, dict[str, Any], list[Update]]:
        with passes.failing_together(), watchdog.watched(), objects.recording() as updates:
            micro = passes.prepare(micro)
            outputs = {n: out.detach() for n, out in passes.forward(passes.model, micro).items()}
            for name, out in outputs.items():
                if isinstance(out, list) and micro.samples not in (0, len(out)):
                    raise UserError(
                        f"The output '{name}' is a list of {len(out)} for {micro.samples} samples. "
                        "Give it one item for each sample."
                    )
            counts = count(passes.model, micro)
        return micro.samples, outputs, counts, updates

    while True:
        with passes.failing_together(), watchdog.watched():
            loaded = next(shares, None)
        if loaded is None:
            return
        yield with_gradients_if_needed(functools.partial(run, loaded[0]))


class _Groups:
    """`batch_loss` on groups of the global batch's size, each as soon as its rows have come."""

    def __init__(self, passes: Passes, size: int) -> None:
        self._passes, self._size = passes, size
        self._parts: list[Rows] = []
        self._done = self._waiting = 0  # samples
        self.sums: Totals = {}
        self.counts: Totals = {}

    def add(self, rows: Rows, samples: int) -> None:
        if odd := [name for name, values in rows.items() if len(values) != samples]:
            raise UserError(
                f"batch_loss needs one row for each sample, and the output '{odd[0]}' has "
                f"{len(rows[odd[0]])} for {samples}. Put the samples on its first axis."
            )
        room = min(samples, self._size - self._waiting)
        self._parts.append(cut(rows, slice(room)))
        self._waiting += room
        if self._waiting == self._size:
            self.finish()
        if room < samples:
            self.add(cut(rows, slice(room, None)), samples - room)

    def finish(self) -> None:
        passes, size = self._passes, self._waiting
        if group := for_batch_loss(join(self._parts), passes.ranks.device):
            reseed("batch_loss", self._done, device=passes.ranks.device)
            with passes.sharded.in_hook(), passes.autocast:
                values = batch_losses(passes.model, group)
            add_to(self.sums, ((n, float(x) * size) for n, x in values.items()), exact=False)
            add_to(self.counts, dict.fromkeys(values, size).items(), exact=False)
        self._parts, self._done, self._waiting = [], self._done + size, 0


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _can_encode(tokenizer: Any, prompt: str) -> bool:
    """A text sample is not worth ending a run for."""
    try:
        tokenizer.encode(prompt)
    except UserError as error:
        _warn_once(f"No text is sampled. {error} Set another trainer.sample_prompt.")
        return False
    return True


def can_sample(model: Any, data: Any) -> bool:
    return hook(model, "logits") is not None and data.tokenizer is not None


def _sample(passes: Passes, config: Config, data: Any) -> str:
    logits: Any = hook(passes.model, "logits")
    trainer, window = config.trainer, data.info.get("seq_len", 0)
    arguments = trainer.sample_prompt, trainer.sample_tokens, window, passes.ranks.device

    def agreed(tokens: torch.Tensor) -> torch.Tensor:
        """Rank 0's scores, or ranks that round differently could stop at different tokens."""
        scores = logits(tokens)[:, -1:].to("cpu", torch.float32, copy=True)
        if passes.ranks.size > 1:
            torch.distributed.broadcast(scores, 0, group=passes.ranks.group)
        return scores

    with passes.sharded.in_hook(), passes.autocast:
        return generate(agreed, data.tokenizer, *arguments, seed=config.seed)
