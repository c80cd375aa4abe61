"""The training loop. Every rank runs it, and it never asks how the model is sharded."""

import dataclasses
import math
from pathlib import Path

from isotrain import build, checkpoint
from isotrain.errors import RunFailed
from isotrain.launch.ranks import Ranks
from isotrain.launch.signals import stop_requested
from isotrain.runs.job import Job
from isotrain.tracking.tracker import Tracker
from isotrain.training.buffers import Buffers
from isotrain.training.ema import EMA
from isotrain.training.passes import (
    SAMPLES,
    TOKENS,
    Passes,
    begin_update,
    fetch,
    means,
    step_optimizer,
)
from isotrain.training.precision import LossScaler


def train(job: Job, ranks: Ranks) -> int:
    """Run to the last update and return 0, or save early and return the signal that asked."""
    config, settings, run_dir = job.config, job.config.trainer, job.folder.path

    sharded = build.sharded(config, job.data.info, ranks)
    model, optimizer = sharded.model, sharded.optimizer
    if config.init_from and not job.checkpoint:
        checkpoint.load_weights(Path(config.init_from), sharded.state(), group=ranks.group)
        sharded.refresh()
    passes = Passes(sharded, ranks, config.precision)
    schedule = build.schedule(config, optimizer, ranks)
    scaler = LossScaler.for_precision(config.precision)
    ema = EMA(sharded, settings.ema_decay)
    buffers = Buffers(model, ranks)
    state = sharded.state(ema.shards)
    checkpoints = checkpoint.Checkpoints(run_dir, config.checkpoint.keep, ranks.group)

    # The data and the schedule are functions of the update count, so the count restores them.
    done = 0
    if job.checkpoint:
        meta = checkpoint.read_meta(job.checkpoint)
        done, scaler = meta["step"], LossScaler(**meta["loss_scaler"])
        checkpoint.load(job.checkpoint, state, group=ranks.group)
        sharded.refresh()
        schedule.replay(done)
    batches = build.batches(config, job.data, ranks, range(done, settings.max_steps))
    micro_batches = next(batches, [])

    with Tracker(job, ranks, model, done) as tracker:
        for step in range(done + 1, settings.max_steps + 1):
            last = step == settings.max_steps
            begin_update(model, config.seed, step, ranks.device)

            # Queue the device's work, and load the next batch while it runs.
            sums, counts = passes.accumulate(micro_batches, scaler.scale)
            norm = sharded.clip(settings.clip_grad_norm or math.inf, scaler.scale)
            micro_batches = next(batches, [])
            totals, grad_norm = fetch(sums, norm)

            # One reduction adds up the losses and agrees on whether to stop.
            totals = ranks.sum({**totals, "#stop": stop_requested()})
            stop = totals.pop("#stop") and not last
            metrics = means(totals, counts)
            if not math.isfinite(metrics["loss"]):
                raise RunFailed(f"The loss is {metrics['loss']} at update {step}.")

            lr = float(optimizer.param_groups[0]["lr"])
            if scaler.accepts(math.isfinite(grad_norm), step):
                step_optimizer(optimizer, config.seed, step, ranks.device)
                ema.update()
            sharded.zero_grad()
            schedule.step()
            buffers.reconcile()

            tracker.advance(step, counts[SAMPLES], counts[TOKENS])
            if last or step % settings.log_every == 0:
                row = {f"train/{name}": value for name, value in metrics.items()}
                tracker.log_update(row | {"lr": lr, "grad_norm": grad_norm} | scaler.metrics())

            results = {}
            if job.data.val is not None and (last or step % settings.eval_every == 0):
                buffers.reconcile(everything=True)
                with ema.applied():
                    results = passes.evaluate(build.validation_batches(config, job.data, ranks))
                tracker.log_evaluation(results)

            if last or stop or step % config.checkpoint.every == 0:
                buffers.reconcile(everything=True)
                meta = {"loss_scaler": dataclasses.asdict(scaler)}
                with tracker.saving():
                    checkpoints.save(step, state, meta, results.get("val/loss"))
            if stop:
                return max(ranks.gather(stop_requested()))

        if ranks.rank == 0:
            final = checkpoint.select_checkpoint(run_dir, settings.max_steps)
            checkpoint.export(final, run_dir / "model.safetensors")
        tracker.finished = True
    return 0
