"""The training loop. Every rank runs it, and it never asks how the model is sharded.

What happens inside one update is in training/update.py.
"""

import dataclasses
from pathlib import Path

from isotrain import build, checkpoint
from isotrain.launch.console import log
from isotrain.launch.ranks import Ranks
from isotrain.launch.signals import stop_requested
from isotrain.runs.corrections import corrections
from isotrain.runs.job import REVISION, Job
from isotrain.tracking.tracker import Tracker
from isotrain.training.batches import Lookahead
from isotrain.training.passes import SAMPLES, TOKENS
from isotrain.training.precision import LossScaler
from isotrain.training.update import update


def train(job: Job, ranks: Ranks) -> int:
    """Run to the last update and return 0, or save early and return the signal that asked."""
    config, settings, run_dir = job.config, job.config.trainer, job.folder.path

    state = build.train_state(config, job.data.info, ranks, lenient=job.revision < REVISION)
    sharded = state.sharded
    checkpoints = checkpoint.Checkpoints(run_dir, config.checkpoint.keep, ranks.group)

    # The data and the schedule are functions of the update count, so the count restores them.
    done = 0
    if job.checkpoint:
        meta = checkpoint.read_meta(job.checkpoint)
        done, state.scaler = meta["step"], LossScaler(**meta["loss_scaler"])
        state.restore(job.checkpoint)
        state.schedule.replay(done)
        for note in corrections(job, state):
            log.warning(note)
    elif config.init_from:
        tensors = sharded.state(state.ema.shards)
        source = job.init_from or Path(config.init_from)
        checkpoint.load_weights(source, tensors, group=ranks.group)
        sharded.refresh()
    batches = Lookahead(build.batches(config, job.data, ranks, range(done, settings.max_steps)))

    with Tracker(job, ranks, sharded.model, done) as tracker:
        for step in range(done + 1, settings.max_steps + 1):
            outcome = update(state, step, batches.next, meanwhile=batches.load_next)
            last = step == settings.max_steps
            stop = outcome.stop and not last

            tracker.advance(step, outcome.counts[SAMPLES], outcome.counts[TOKENS])
            if last or step % settings.log_every == 0:
                row = {f"train/{name}": value for name, value in outcome.metrics.items()}
                row |= {"lr": outcome.lr, "grad_norm": outcome.grad_norm}
                tracker.log_update(row | state.scaler.metrics())

            results = {}
            if job.data.val is not None and (last or step % settings.eval_every == 0):
                results = state.evaluate(build.validation_batches(config, job.data, ranks))
                tracker.log_evaluation(results)

            if last or stop or step % config.checkpoint.every == 0:
                meta = {"loss_scaler": dataclasses.asdict(state.scaler)}
                with tracker.saving():
                    checkpoints.save(step, state.to_save(), meta, results.get("val/loss"))
            if stop:
                return max(ranks.gather(stop_requested()))

        if ranks.rank == 0:
            final = checkpoint.select_checkpoint(run_dir, settings.max_steps)
            digest = checkpoint.export(final, run_dir / "model.safetensors")
            job.folder.update_summary({"weights_sha256": digest})
        tracker.finished = True
    return 0
