"""One evaluation: the validation sets, the model's `metrics` and `on_evaluation`, and a text."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from isotrain.config import Config
from isotrain.errors import UserError
from isotrain.launch import watchdog
from isotrain.training.batches import MicroBatch
from isotrain.training.buffers import Buffers, on_copies
from isotrain.training.contract import batch_losses, hook
from isotrain.training.coupling import for_batch_loss
from isotrain.training.generation import generate
from isotrain.training.passes import Passes
from isotrain.training.reports import Media, sort_out
from isotrain.training.rows import Rows, join, rows_of
from isotrain.training.seeds import reseed
from isotrain.training.sums import SAMPLES, Totals, add_to, count, means
from isotrain.zero.torch_internals import version

log = logging.getLogger(__name__)

Shares = Iterable[list[MicroBatch]]  # this rank's part of a data set, one micro-batch at a time
Report = dict[str, float | Media]


class Evaluation(NamedTuple):
    metrics: dict[str, float]  # the same on every rank
    media: dict[str, Media]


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
                found = sort_out(method(step), "on_evaluation", matrices_are_images=True)
            if taken := sorted(found.keys() & report.keys()):
                raise UserError(f"on_evaluation returns '{taken[0]}', which is a metric already.")
            report |= found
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
    for name, shares in sets.items():
        sums: Totals = {}
        counts: Totals = {}
        rows = []
        for micro, outputs, own in _outputs(passes, iter(shares)):
            if micro.samples:
                add_to(counts, own.items(), passes.exact)
                add_to(sums, ((n, out) for n, out in outputs.items() if not out.ndim), passes.exact)
                if whole_set or couples:
                    rows.append({n: out.cpu() for n, out in rows_of(outputs).items()})
        sums, counts = passes.tally.add_up(sums), passes.tally.add_up(counts)
        joined = join(passes.in_order(rows)) if whole_set or couples else {}
        for values, size in _batch_losses(passes, config, joined, counts) if couples else ():
            add_to(sums, ((n, float(x) * size) for n, x in values.items()), exact=False)
            add_to(counts, dict.fromkeys(values, size).items(), exact=False)
        found: Report = {**means(sums, counts, passes.has_phases)}
        if warns and {counts.get(term) for term in sums if term.startswith("loss")} == {0}:
            which = f"The {'validation' if split == 'val' else split} set {name}".strip()
            _warn_once(f"{which} has no target that counts, so it has no loss. Are all masked?")
        if whole_set:
            with passes.failing_together(), passes.sharded.in_hook():
                found |= sort_out(whole_set(joined), "metrics", matrices_are_images=False)
        report |= {f"{name}/{key}".lstrip("/"): value for key, value in found.items()}
        for totals, of_set in zip(pooled, (sums, counts), strict=True):
            add_to(totals, of_set.items(), exact=False)
    return {**means(*pooled, passes.has_phases), **report} if sets else {}


def _outputs(
    passes: Passes, shares: Iterator[list[MicroBatch]]
) -> Iterator[tuple[MicroBatch, Rows, dict[str, Any]]]:
    """Each micro-batch with its outputs and counts. An error on one rank is raised on all."""
    while True:
        with passes.failing_together(), watchdog.watched():
            loaded = next(shares, None)
        if loaded is None:
            return
        with passes.failing_together(), watchdog.watched():
            micro = passes.prepare(loaded[0])
            outputs = passes.forward(passes.model, micro)
            counts = count(passes.model, micro)
        yield micro, outputs, counts


def _batch_losses(
    passes: Passes, config: Config, joined: Rows, counts: Totals
) -> Iterator[tuple[Rows, int]]:
    """`batch_loss` on groups of the global batch's size, each with its number of samples."""
    samples, size, device = int(counts[SAMPLES]), config.trainer.batch_size, passes.ranks.device
    if odd := [name for name, rows in joined.items() if len(rows) != samples]:
        raise UserError(
            f"batch_loss needs one row for each sample, and the output '{odd[0]}' has "
            f"{len(joined[odd[0]])} for {samples}. Put the samples on its first axis."
        )
    for start in range(0, samples if joined else 0, size):
        group = for_batch_loss(
            {n: rows[start : start + size] for n, rows in joined.items()}, device
        )
        reseed("batch_loss", start, device=device)
        with passes.sharded.in_hook(), passes.autocast:
            values = batch_losses(passes.model, group)
        yield values, min(size, samples - start)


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
