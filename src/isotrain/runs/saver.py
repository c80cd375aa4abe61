"""What goes into a run's checkpoints besides tensors, and how a run takes up one of them."""

import dataclasses
from typing import Any

from isotrain import checkpoint
from isotrain.checkpoint import loop_state
from isotrain.checkpoint.folder import read_metrics
from isotrain.runs.job import Job
from isotrain.runs.weights import load_initial
from isotrain.training.monitor import Monitor
from isotrain.training.precision import LossScaler
from isotrain.training.update import TrainState


class Saver:
    """Every rank constructs it and calls its methods together."""

    def __init__(self, job: Job, state: TrainState) -> None:
        self._job, self._state = job, state
        self.monitor = Monitor(job.config, state.schedule.scheduler)
        self.latest: int | None = None  # the step of the newest checkpoint
        self.metrics: dict[str, float] = {}  # that were saved with it
        self.bookmark: Any = None  # the place in a stream that a resume goes on from
        self.restored: dict[str, Any] = {}  # all the meta of the checkpoint that was restored
        self.meta: dict[str, Any] = {}  # further JSON values, which every later save stores
        self.loop_state: dict[str, Any] = {}  # `Trainer.state`
        summary = state.ranks.gather(job.folder.summary)[0]
        self._parent, self._finished_at = (
            summary.get("parent", {}),
            summary.get("earlier_result", {}).get("step"),
        )
        settings = job.config.checkpoint
        self._checkpoints = checkpoint.Checkpoints(
            job.folder.path, settings.keep, state.ranks.group, self._stays, settings.background
        )

    def is_due(self, step: int) -> bool:
        config = self._job.config
        named = step in (self.monitor.best_step, config.trainer.pause_at)
        return named or step % config.checkpoint.every == 0 or self._is_milestone(step)

    def _is_milestone(self, step: int) -> bool:
        every = self._job.config.checkpoint.keep_every
        return bool(every and step and step % every == 0)

    def _stays(self, step: int) -> bool:
        return self._is_milestone(step) or step == self._finished_at

    def save(self, step: int, metrics: dict[str, float], bookmark: Any = None) -> None:
        meta = (
            self.meta
            | {
                "loss_scaler": dataclasses.asdict(self._state.scaler),
                "monitor": self.monitor.state(),
                "metrics": metrics,
                "loop": loop_state.pack(self.loop_state, self._state.ranks),
            }
            | ({"stream": bookmark} if bookmark else {})
        )
        self._checkpoints.save(step, self._state.to_save(), meta, metrics.get("val/loss"))
        self.latest, self.metrics = step, metrics

    def wait(self) -> None:
        """For a save in the background to be whole."""
        self._checkpoints.wait()

    def restore(self) -> int:
        """Load the job's checkpoint, or its first weights. Returns how many updates are done."""
        job, state = self._job, self._state
        if not job.checkpoint:
            if job.config.init_from:
                tensors = state.sharded.state(state.ema.shards)
                load_initial(job.config, job.init_from, tensors, state.ranks.group)
                state.sharded.refresh()
            return 0
        self.restored = meta = checkpoint.read_meta(job.checkpoint)
        self.loop_state.update(loop_state.read(job.checkpoint, state.ranks.device))
        self.latest = done = meta["step"]
        self.metrics = meta.get("metrics", {})
        # At its start, a branch reads a checkpoint that was saved under its parent's config.
        changed = self._parent["changed"] if self._parent.get("step") == done else []
        if not any(key == "seed" or key.partition(".")[0] == "data" for key in changed):
            self.bookmark = meta.get("stream")
        if "precision" not in changed:
            state.scaler = LossScaler(**meta["loss_scaler"])
        options = [key.removeprefix("optimizer.") for key in changed]
        if "trainer.phases" in changed:
            options += [key for node in job.config.nodes("optimizer").values() for key in node]
        state.restore(job.checkpoint, skip_options=options)
        self._restore_monitor(meta.get("monitor"), changed)
        # The data and the schedule are functions of the update count, so the count restores them.
        state.schedule.replay(done)
        return done

    def _restore_monitor(self, stored: dict[str, Any] | None, changed: list[str]) -> None:
        monitor = self.monitor
        if stored:
            monitor.restore(stored)
        same = stored is not None and (stored["name"], stored["mode"]) == (
            monitor.name,
            monitor.mode,
        )
        other_data = any(key == "data" or key == "trainer.eval_samples" for key in changed)
        if changed or not same:
            monitor.start_afresh(same_scale=same and not other_data)
        if not same and not other_data:
            for step, metrics in read_metrics(self._job.folder.path).items():
                if step <= (self.latest or 0):
                    monitor.consider(step, metrics.get(monitor.name))

    def export(self, step: int) -> None:
        """Write the final weights."""
        folder = self._job.folder
        if self._state.ranks.rank == 0:
            final = checkpoint.select_checkpoint(folder.path, step)
            digest = checkpoint.export(final, folder.path / "model.safetensors")
            folder.update_summary({"weights_sha256": digest})
            if self._finished_at:  # a run that grew has its own result now
                self._finished_at = None
                self._checkpoints.prune(step)
