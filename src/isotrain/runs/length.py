"""How many updates a run has, where the config says it in epochs or tokens."""

import math
from typing import Any

from isotrain.config import Config
from isotrain.config.schema import TrainerConfig
from isotrain.data import Data
from isotrain.errors import UserError
from isotrain.runs.resume import open_warmups
from isotrain.training.batches import MicroBatch
from isotrain.training.passes import TOKENS, count


def updates_per_epoch(trainer: TrainerConfig, data: Data) -> int:
    return math.ceil(len(data.train) / trainer.batch_size)


def set_length(trainer: TrainerConfig, data: Data) -> None:
    if trainer.epochs:
        trainer.max_steps = math.ceil(round(trainer.epochs * updates_per_epoch(trainer, data), 6))
    elif trainer.max_tokens:
        samples = math.ceil(trainer.max_tokens / _tokens_per_sample(data))
        epochs, rest = divmod(samples, len(data.train))  # an epoch's last batch may be short
        trainer.max_steps = epochs * updates_per_epoch(trainer, data)
        trainer.max_steps += math.ceil(rest / trainer.batch_size)


def set_warmup(config: Config) -> None:
    """Turn each warmup_ratio into updates, once, so that a longer run keeps its warm-up."""
    for node in open_warmups(config).values():
        share: Any = node.get("warmup_ratio", config.scheduler.get("warmup_ratio", 0))
        node["warmup_steps"] = math.ceil(round(share * config.trainer.max_steps, 6))


def _tokens_per_sample(data: Data) -> int:
    size = len(data.train)
    samples = (data.train[index] for index in range(0, size, math.ceil(size / 256)))
    lengths = {count(None, MicroBatch(data.collate([one]), 1, 0))[TOKENS] for one in samples}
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
    trainer.batch_size = trainer.eval_samples = min(
        trainer.batch_size, 2 * trainer.micro_batch_size
    )
    trainer.log_every = trainer.eval_every = trainer.watch_every = config.checkpoint.every = 1
    trainer.sample_tokens = min(trainer.sample_tokens, 8)
    for node in (config.scheduler, *(phase.scheduler for phase in trainer.phases)):
        if node.get("warmup_steps"):
            node["warmup_steps"] = 1
