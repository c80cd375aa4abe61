"""How many updates a run has, where the config says it in epochs or tokens."""

import math
from typing import Any

from isotrain.config import Config
from isotrain.config.schema import TrainerConfig
from isotrain.data import Data
from isotrain.data.stream import Stream
from isotrain.errors import UserError
from isotrain.training.batches import MicroBatch
from isotrain.training.order import (
    Mixture,
    OwnBatches,
    Weighted,
    batches_in,
    turns_taken,
    whole_shares,
)
from isotrain.training.sums import TOKENS, count


def is_endless(data: Data) -> bool:
    """Whether batches follow each other without epochs, and so without short ones."""
    return isinstance(data.train, Mixture | Stream)


def updates_per_epoch(trainer: TrainerConfig, data: Data) -> int:
    drops = trainer.drop_last and not is_endless(data)
    return batches_in(len(data.train), trainer.batch_size, drops)


def epochs_after(trainer: TrainerConfig, data: Data, batches: int) -> float | None:
    """How many passes over the data the first `batches` make. A stream has none."""
    if isinstance(train := data.train, OwnBatches):
        epoch, place = train.locate(batches)
        return epoch + place / (train.start_of(epoch + 1) - train.start_of(epoch))
    return None if isinstance(train, Stream) else batches / (updates_per_epoch(trainer, data) or 1)


def batches_for(trainer: TrainerConfig, data: Data, epochs: float) -> int:
    if isinstance(train := data.train, OwnBatches):
        first, following = (train.start_of(int(epochs) + more) for more in (0, 1))
        return first + math.ceil(round(epochs % 1 * (following - first), 6))
    return math.ceil(round(epochs * updates_per_epoch(trainer, data), 6))


def set_length(trainer: TrainerConfig, data: Data, saved: TrainerConfig | None = None) -> None:
    """A `saved` run keeps its length, and grows by as much as its request does."""
    if (updates := updates_for(trainer, data)) is not None:
        before = saved and updates_for(saved, data)
        # In a branch, the updates that are done need not be the batches that are.
        trainer.max_steps = updates + (saved.max_steps - before if saved and before else 0)
    if isinstance(data.train, OwnBatches):  # what plans and micro-batches must allow for
        trainer.batch_size = data.train.largest((saved or trainer).max_steps)


def updates_for(trainer: TrainerConfig, data: Data) -> int | None:
    """How many batches trainer.epochs or trainer.max_tokens take."""
    size, batch = len(data.train), trainer.batch_size
    if isinstance(data.train, OwnBatches) and (trainer.drop_last or trainer.max_tokens):
        raise UserError(
            "The training set has `batches`, so trainer.drop_last and max_tokens cannot be used."
        )
    if trainer.drop_last and size < batch and not isinstance(data.train, Mixture):
        raise UserError(
            f"trainer.drop_last leaves nothing: trainer.batch_size is {batch}, and there are "
            f"{size} training samples."
        )
    if trainer.epochs and isinstance(data.train, Stream):
        raise UserError("A stream has no length, and so no trainer.epochs. Use trainer.max_steps.")
    if trainer.epochs:
        return batches_for(trainer, data, trainer.epochs)
    if trainer.max_tokens:
        samples = math.ceil(trainer.max_tokens / _tokens_per_sample(data))
        full = trainer.drop_last or is_endless(data)  # else an epoch's last batch may be short
        epochs, rest = (0, samples) if full else divmod(samples, size)
        return epochs * updates_per_epoch(trainer, data) + math.ceil(rest / batch)
    return None


def describe_order(trainer: TrainerConfig, data: Data) -> list[str]:
    """What a user should hear if the samples are not simply shuffled."""
    train = data.train
    if isinstance(train, Weighted):
        by = (
            "so that the classes are balanced" if trainer.sampling == "balanced" else "by `weights`"
        )
        return [f"Training samples are drawn {by}. trainer.sampling=uniform draws all alike."]
    if isinstance(train, OwnBatches):
        return [
            f"The training set gives its own batches, {train.start_of(1):,} in the first epoch. "
            f"trainer.batch_size is the largest: {trainer.batch_size:,}."
        ]
    if isinstance(train, Stream):
        unused = " trainer.loader_workers is unused." * bool(trainer.loader_workers)
        return [f"Each rank reads the whole stream, and keeps its own samples.{unused}"]
    if not isinstance(train, Mixture):
        return []
    shares = whole_shares(train.weights_by_name)
    counts = turns_taken(shares, (trainer.max_steps + trainer.skip_batches) * trainer.batch_size)
    return [
        f"Source {name}: {shares[name] / sum(shares.values()):.1%} of the samples; "
        f"{(counts[name] + train.ahead.get(name, 0)) / size:.3g} epochs of its {size:,}."
        for name, size in train.sizes.items()
    ]


def set_warmup(config: Config) -> None:
    """Turn each warmup_ratio into updates, once, so that a longer run keeps its warm-up."""
    for node in (config.scheduler, *(phase.scheduler for phase in config.trainer.phases)):
        # A phase's own share replaces the number that it would take over from the run.
        only_a_share = "warmup_ratio" in node and "_target_" not in node
        if node.get("warmup_steps", None if only_a_share else 0) is None:
            share: Any = node.get("warmup_ratio", config.scheduler.get("warmup_ratio", 0))
            node["warmup_steps"] = math.ceil(round(share * config.trainer.max_steps, 6))


def _tokens_per_sample(data: Data) -> int:
    size = len(data.train)
    samples = (data.train[index] for index in range(0, size, math.ceil(size / 256)))
    lengths = {int(count(None, MicroBatch(data.collate([x]), 1, 0))[TOKENS]) for x in samples}
    if len(lengths) > 1 or 0 in lengths:
        found = f"from {min(lengths)} to {max(lengths)}" if max(lengths) else "none"
        raise UserError(
            "trainer.max_tokens needs samples with one number of `tokens`, and these have "
            f"{found}. Use trainer.max_steps or trainer.epochs."
        )
    return lengths.pop()


def shrink_for_smoke_test(config: Config) -> None:
    trainer = config.trainer
    trainer.max_steps = 2
    trainer.batch_size = min(trainer.batch_size, 2 * trainer.micro_batch_size)
    trainer.eval_samples = trainer.batch_size
    trainer.log_every = trainer.eval_every = trainer.watch_every = config.checkpoint.every = 1
    trainer.sample_tokens = min(trainer.sample_tokens, 8)
    for node in (config.scheduler, *(phase.scheduler for phase in trainer.phases)):
        if node.get("warmup_steps"):
            node["warmup_steps"] = 1
