"""What goes into a run's checkpoints besides tensors, and how a run takes up one of them."""

import dataclasses
import time
from typing import Any

from isotrain import checkpoint
from isotrain.checkpoint import loop_state
from isotrain.checkpoint.folder import read_metrics, saved_checkpoints
from isotrain.launch.console import log
from isotrain.runs.job import Job
from isotrain.runs.weights import FINAL, load_initial
from isotrain.training.monitor import Monitor
from isotrain.training.precision import LossScaler
from isotrain.training.state import TrainState

# A branch that changes one of these builds its optimizer's groups anew.
_DECIDE_GROUPS = ("optimizer", "param_groups", "model", "trainer.phases", "trainer.kinds_by_shape")
# If it changes these, or the model and so perhaps the loss, the parent's scores do not count.
_DECIDE_SCALE = ("data", "code", "trainer.eval_samples")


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
        self.loop_state: dict[str, Any] = state.loop_state  # `Trainer.state`
        summary = state.ranks.gather(job.folder.summary)[0]
        self._parent, earlier = summary.get("parent", {}), summary.get("earlier_result", {})
        self._earlier_end = earlier.get("step")  # of a finished run that is being made longer
        self._milestones: set[int] = set()  # they stay, whatever `keep_every` says later
        self._saved_at, self._next_look = time.monotonic(), 0
        settings = job.config.checkpoint
        self._checkpoints = checkpoint.Checkpoints(
            job.folder.path, settings.keep, state.ranks.group, settings.background
        )

    def is_due(self, step: int) -> bool:
        config = self._job.config
        named = step in (self.monitor.best_step, config.trainer.pause_at)
        regular = step % config.checkpoint.every == 0 or self._is_milestone(step)
        return named or regular or self._time_is_up(step)

    def _time_is_up(self, step: int) -> bool:
        """By rank 0's clock, which the others ask for every few seconds."""
        minutes = self._job.config.checkpoint.every_minutes
        if not minutes or step < self._next_look:
            return False
        elapsed = self._state.ranks.gather(time.monotonic() - self._saved_at)[0]
        pace = elapsed / max(step - (self.latest or 0), 1)
        self._next_look = step + int(min(60 * minutes - elapsed, 5) / pace)
        return elapsed >= 60 * minutes

    def _is_milestone(self, step: int) -> bool:
        every = self._job.config.checkpoint.keep_every
        return bool(every and step and step % every == 0)

    def _staying(self) -> set[int]:
        named = self.monitor.best_step, self._earlier_end
        return self._milestones | {step for step in named if step is not None}

    def save(self, step: int, metrics: dict[str, float], bookmark: Any = None) -> None:
        if self._is_milestone(step):
            self._milestones.add(step)
        meta = self.meta | {
            "loss_scaler": dataclasses.asdict(self._state.scaler),
            "monitor": self.monitor.state(),
            "metrics": metrics,
            "milestones": sorted(self._milestones),
            "stream": bookmark or None,
            "loop": loop_state.pack(self.loop_state, self._state.ranks),
        }
        self._checkpoints.save(step, self._state.to_save(), meta, self._staying())
        self.latest, self.metrics, self._saved_at = step, metrics, time.monotonic()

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
        options = [
            key.removeprefix("optimizer.") for key in changed if key.startswith(_DECIDE_GROUPS)
        ]
        if options:
            options += [key for node in job.config.nodes("optimizer").values() for key in node]
        state.restore(job.checkpoint, skip_options=options)
        present = {step for step in saved_checkpoints(job.folder.path) if step <= done}
        # An earlier release did not record its milestones, so any of its checkpoints may be one.
        self._milestones = set(meta.get("milestones", present))
        self._milestones |= set(filter(self._is_milestone, present))
        self._restore_monitor(meta.get("monitor"), changed, present)
        # The data and the schedule are functions of the update count, so the count restores them.
        state.schedule.replay(done)
        return done

    def _restore_monitor(
        self, stored: dict[str, Any] | None, changed: list[str], present: set[int]
    ) -> None:
        monitor = self.monitor
        if stored:
            monitor.restore(stored)
        same = bool(stored and (stored["name"], stored["mode"]) == (monitor.name, monitor.mode))
        other_scale = any(key in _DECIDE_SCALE or key.startswith("model.") for key in changed)
        if changed or not same:
            monitor.start_afresh(same_scale=same and not other_scale)
        if changed and monitor.best_step not in present:  # it is the parent's, not this run's
            monitor.best = monitor.best_step = None
        if (changed or not same) and monitor.best is None and not other_scale:
            for step, metrics in read_metrics(self._job.folder.path).items():
                if step <= (self.latest or 0):
                    monitor.consider(step, metrics.get(monitor.name))

    def export(self, step: int) -> None:
        """Write the final weights: those of the last update, or after early stopping the best."""
        folder, best = self._job.folder, self.monitor.best_step
        if self._state.ranks.rank != 0:
            return
        final = best if self.monitor.out_of_patience and best is not None else step
        if final not in saved_checkpoints(folder.path):
            log.warning(f"The best update, {best}, is the parent's. {FINAL} holds update {step}.")
            final = step
        source = checkpoint.select_checkpoint(folder.path, final)
        digest = checkpoint.export(source, folder.path / FINAL)
        folder.update_summary({"weights_sha256": digest, "final_step": final})
        if self._earlier_end:  # a run that grew has its own result now
            self._earlier_end = None
            self._checkpoints.prune(step, self._staying())
