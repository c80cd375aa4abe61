"""What a branch derives: its place in the data, its length and its warm-up."""

import contextlib
import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from isotrain import build
from isotrain.config import Config
from isotrain.config.interpolations import relocate
from isotrain.config.request import deriving, request_of
from isotrain.config.schema import check_warmup
from isotrain.data.node import sources_of
from isotrain.errors import UserError
from isotrain.runs import initial, migrate, resume
from isotrain.runs.folder import RunFolder
from isotrain.runs.job import Job
from isotrain.runs.length import (
    batches_for,
    epochs_after,
    is_endless,
    set_warmup,
    updates_for,
    updates_per_epoch,
)
from isotrain.runs.weights import check_same_info
from isotrain.training.order import Mixture, OwnBatches, turns_taken, whole_shares


def branch_job(
    config: Config,
    saved: Config,
    parent: RunFolder,
    step: int,
    skip: int,
    derive: Callable[[Config, Config], Job],
) -> Job:
    """What follows from the branch's request. With no change, that is what the parent derived."""
    changed = resume.differences(config, request_of(relocate(saved, config.run_dir)))
    if any(key.startswith(("trainer.skip_batches", "trainer.skip_samples")) for key in changed):
        raise UserError("A branch finds its own place in the data. To move it on, use --skip.")
    is_hf = str(saved.model.get("_target_")).startswith("isotrain.models.hf")
    first_weights = ("model.name", "model.revision", "model.pretrained") if is_hf else ()
    if step and (keys := [k for k in changed if k.startswith("init_") or k in first_weights]):
        raise UserError(
            f"{keys[0]} applies before the first update, and this branch takes the weights of "
            f"update {step}. Use --checkpoint 0, or start a new run."
        )
    kept = copy.deepcopy(saved)
    kept.logger.name = None
    if changed:  # only the model's own stay, such as its commit, unless it is another model
        is_same = not changed.keys() & {"model._target_", "model.name"}
        kept.asked = {k: v for k, v in saved.asked.items() if k.startswith("model.") and is_same}
    request, config = config, copy.deepcopy(config)
    with deriving(config):
        initial.keep_alphabet(config, parent.path)
    job = derive(config, kept)

    trained_on, trainer = parent.read_json("data.json"), job.config.trainer
    check_same_info(trained_on["info"], job.data.info)
    if step:
        unwritten = job.data.origin.modified <= (parent.path / "data.json").stat().st_mtime
        same_files = bool(unwritten and job.data.origin.modified) and request.data == saved.data
        job.data.origin.check_unseen(migrate.data_record(trained_on, job.data, same_files))
    if not step and parent.summary.get("parent", {}).get("step"):
        # The parent's offsets hold only after the update at which it branched itself.
        saved = replace(saved, trainer=replace(saved.trainer, skip_batches=0, skip_samples={}))
    with deriving(job.config):
        place = _place_in_data(job, saved, step + saved.trainer.skip_batches)
        trainer.skip_samples = _places_in_sources(job, saved, step, place)
        trainer.skip_batches = place + skip - step
        if (updates := updates_for(trainer, job.data)) is not None:
            done = _counted(job, saved, trained_on, step) if step else 0
            trainer.max_steps = step + updates - done
        if changed or trainer.max_steps != saved.trainer.max_steps:
            job.config.scheduler = copy.deepcopy(request.scheduler)
            trainer.phases = copy.deepcopy(request.trainer.phases)
            set_warmup(job.config)
    if trainer.max_steps <= step:
        raise UserError(
            f"The branch would end at update {trainer.max_steps}, and begins after {step}. Raise "
            "trainer.max_steps (or epochs, or max_tokens), which counts the parent's updates too."
        )
    check_warmup(job.config)
    return job


def _counted(job: Job, saved: Config, trained_on: dict[str, Any], step: int) -> int:
    """How many of the branch's batches the parent has done, towards its epochs or tokens."""
    old, done = saved.trainer, step + saved.trainer.skip_batches
    if trained_on["fingerprint"] == job.data.fingerprint and (whole := updates_for(old, job.data)):
        done = whole - (old.max_steps - step)  # batches that were passed over do not count
    if job.config.trainer.max_tokens and (seq_len := job.data.info.get("seq_len")):
        done = round(done * trained_on["info"].get("seq_len", seq_len) / seq_len)
    return _place_in_data(job, saved, done)


def _place_in_data(job: Job, saved: Config, batches: int) -> int:
    """The parent's `batches` in the branch's. At another batch size, no sample comes twice."""
    new, old = job.config.trainer, saved.trainer
    if is_endless(job.data):
        return math.ceil(batches * old.batch_size / new.batch_size)
    if isinstance(job.data.train, OwnBatches):
        then = job.data
        if (job.config.data, job.config.seed) != (saved.data, saved.seed):
            with contextlib.suppress(UserError, OSError):  # its files may be gone
                then = build.data(saved)  # only its own batches tell how far it had come
        return batches_for(new, job.data, epochs_after(old, then, batches) or 0)
    epoch, place = divmod(batches, updates_per_epoch(old, job.data) or 1)
    return epoch * updates_per_epoch(new, job.data) + math.ceil(
        place * old.batch_size / new.batch_size
    )


def _places_in_sources(job: Job, saved: Config, step: int, place: int) -> dict[str, int]:
    """Under other weights, each source of a mixture goes on where it was."""
    if not isinstance(job.data.train, Mixture):
        return {}
    new, old = job.config.trainer, saved.trainer
    due = turns_taken(whole_shares(job.data.train.weights_by_name), place * new.batch_size)
    weights = {name: node["weight"] for name, node in sources_of(saved.data).items()}
    position = (step + old.skip_batches) * old.batch_size
    used = turns_taken(whole_shares(weights), position) if weights else {}
    ahead = {n: used.get(n, 0) + old.skip_samples.get(n, 0) - count for n, count in due.items()}
    return {name: count for name, count in ahead.items() if count}
