"""What happens around a loop's updates: resuming, logging, evaluating, saving and stopping."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

from isotrain import build
from isotrain.checkpoint import loop_state
from isotrain.errors import UserError
from isotrain.launch.console import log
from isotrain.launch.ranks import Ranks
from isotrain.launch.signals import stop_requested
from isotrain.runs import code
from isotrain.runs.job import Job
from isotrain.runs.length import epochs_after
from isotrain.runs.resume import branch_command
from isotrain.runs.saver import Saver
from isotrain.tracking.tracker import Tracker
from isotrain.training import trials
from isotrain.training.batches import Lookahead, MicroBatch
from isotrain.training.diagnosis import NotFinite
from isotrain.training.evaluation import Evaluation
from isotrain.training.fingerprints import Fingerprints
from isotrain.training.norms import uses_batch_statistics
from isotrain.training.update import Update

UNEVALUATED = "unevaluated"  # among a checkpoint's metrics, if its evaluation failed


class Lifecycle:
    """Every rank constructs it and calls its methods together."""

    def __init__(self, job: Job, ranks: Ranks) -> None:
        self.job, self.ranks, self.settings = job, ranks, job.config.trainer
        if self.settings.eval_every_epochs and self._epochs(0) is None:
            raise UserError("A stream has no epochs for trainer.eval_every_epochs. Use eval_every.")
        self.state = build.train_state(job.config, job.injected_kwargs, ranks)
        self.saver = saver = Saver(job, self.state)
        self.step, self.monitor = saver.restore(), saver.monitor
        code.check(job, ranks, lambda: self._fixed_batch_losses(recall=True))
        code.record(job, ranks, self.step)
        self.signal = 0  # that stopped the run
        self.changed = False  # since the last save
        self._metrics = dict(saver.metrics)  # of the last update, with those of its evaluation
        self._unlogged: dict[str, float] = {}  # its row, if none was due
        self._evaluated = self._metrics.pop(UNEVALUATED, None) is None
        self._stop = False  # a signal has reached some rank
        self._exhausted = False  # false after the loop, if that left early
        self._objective: dict[str, str] = {}
        updates = range(self.step, self.settings.max_steps)
        self._batches = Lookahead(
            build.batches(job.config, job.data, ranks, updates, saver.bookmark)
        )
        place = job.folder.path / "fingerprints.jsonl", self.state.sharded, ranks, self.step
        self._fingerprints = Fingerprints(*place) if job.config.exact else None
        totals = saver.restored.get("totals")
        self._tracker = Tracker(
            job, ranks, self.state.sharded.model, self.step, self.monitor, totals
        )

    def __enter__(self) -> "Lifecycle":
        self._tracker.__enter__()
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._tracker.__exit__(kind, error, traceback)
        if isinstance(error, NotFinite):
            self.saver.wait()
            advice = branch_command(self.job.folder.path, self.saver.latest or 0, skip_to=self.step)
            raise NotFinite(f"{error}\nTo go on past these batches: {advice}") from None

    def updates(self) -> Iterator[tuple[Update, list[MicroBatch]]]:
        """Each update, begun, with its batch. A save that is due waits for the next request."""
        first, last = self.step + 1, self.settings.pause_at or self.settings.max_steps
        if not self._evaluated or (self.settings.eval_first and not self.job.checkpoint):
            self.state.recall(self.step)
            self._evaluate()
            if self.step or self.monitor.best_step == 0:
                self._save()
        while not (self._is_over() or self._stop) and self.step < last:
            self.step, self.changed, self._evaluated = self.step + 1, True, False
            batch = list(self._batches.next)
            update = Update(self.state, self.step, meanwhile=self._batches.load_next)
            if self.step == first:
                self._try_out()
            yield update, batch
            if self._is_over() or self._stop or self.saver.is_due(self.step):
                self._save()
            elif self.step == first:  # so that what cannot be saved fails early
                loop_state.pack(self.state.loop_state, self.ranks)
        self._exhausted = True

    def _try_out(self) -> None:
        """After `on_update`, since `forward` may need what that sets."""
        passes, config, data = self.state.passes, self.job.config, self.job.data
        if uses_batch_statistics(passes.model):
            size = min(self.settings.micro_batch_size, self.settings.batch_size)
            log.info(
                f"BatchNorm normalises over {size} samples. A smaller trainer.micro_batch_size "
                "needs less memory, but is another experiment."
            )
        trials.refuse_collectives(passes, config, data)
        summary = self.ranks.gather(self.job.folder.summary)[0]
        parent = summary.get("parent", {})
        changed = parent["changed"] if parent.get("step") == self.step - 1 else []
        is_new = not self.job.checkpoint or any(
            k.split(".")[0] in ("code", "model") for k in changed
        )
        if is_new:
            trials.refuse_means(passes, config, data)
        if is_new or "micro_batch_matters" not in summary:
            matters = trials.micro_batch_matters(passes, config, data)
            if self.ranks.rank == 0:
                self.job.folder.update_summary({"micro_batch_matters": matters})
        trials.try_validation(
            passes, config, lambda most: build.validation_sets(config, data, self.ranks, most, True)
        )

    def report(self, update: Update, metrics: dict[str, float]) -> dict[str, float]:
        outcome = update.finish(edited=build.has_own_loop(self.job.config))
        self._stop, step = outcome.stop, self.step
        self._metrics = {f"train/{name}": value for name, value in metrics.items()}
        self._announce(outcome.objective)
        if self._fingerprints:
            self._fingerprints.append(step)
        outcome = outcome._replace(metrics=outcome.metrics | metrics)
        self._tracker.advance(step, outcome, self._epochs(step))
        row = {"train/loss": outcome.metrics.get("loss", math.nan)} | self._metrics
        row |= {"lr": outcome.lr, "grad_norm": outcome.grad_norm}
        self._unlogged = row | self.state.scaler.metrics() | dict(outcome.norms)
        if self._is_over() or outcome.norms or step % self.settings.log_every == 0:
            self._log()
        if self._is_over() or self._is_evaluation_due():
            self._evaluate()
        return dict(self._metrics)

    def end(self) -> None:
        """After the loop has returned."""
        tracker, step, left_early = self._tracker, self.step, not self._exhausted
        if left_early:
            tracker.ended_by_loop = step < self.settings.max_steps
            self._log()
            if not self._evaluated:
                self._evaluate()
        finished = left_early or self._is_over()
        # What a loop does after its last batch is meant for the end, and not for a pause.
        if finished and self.changed:
            self._save()
        self.saver.wait()
        if finished:
            self.saver.export(step)
            tracker.status = "finished"
            tracker.stream_ended = step < self.settings.max_steps and not self._batches.next
        elif self._stop:
            self.signal = max(self.ranks.gather(stop_requested()))
        else:
            # A pause must not change the run: an extra evaluation is neither logged nor monitored.
            evaluated = self._is_evaluation_due()
            tracker.unlogged = self.saver.metrics | ({} if evaluated else self._measure().metrics)
            tracker.status = "paused"

    def _is_over(self) -> bool:
        out_of_updates = self.step >= self.settings.max_steps or not self._batches.next
        return out_of_updates or self.monitor.out_of_patience

    def _epochs(self, step: int) -> float | None:
        return epochs_after(self.settings, self.job.data, step + self.settings.skip_batches)

    def _is_evaluation_due(self) -> bool:
        if not (every := self.settings.eval_every_epochs):
            return self.step % self.settings.eval_every == 0
        before, now = (round((self._epochs(self.step - n) or 0) / every, 9) for n in (1, 0))
        return math.floor(now) > math.floor(before)

    def _announce(self, objective: Mapping[str, str]) -> None:
        """At the start, and when a term joins: any output whose name starts with `loss` does."""
        if objective.keys() - self._objective.keys():
            self._objective |= objective
            terms = (text.format(name) for name, text in sorted(self._objective.items()))
            log.info(f"The objective is {' + '.join(terms)}")

    def _log(self) -> None:
        if self._unlogged:
            self._tracker.log_update(self._unlogged)
        self._unlogged = {}

    def _measure(self) -> Evaluation:
        sets = build.validation_sets(self.job.config, self.job.data, self.ranks)
        return self.state.evaluate(self.step, sets, self.job.data)

    def _evaluate(self) -> None:
        try:
            evaluation = self._measure()
            self.monitor.observe(self.step, self._metrics | evaluation.metrics)
        except Exception:
            with contextlib.suppress(Exception):  # a lost rank, for example: the first error counts
                self._rescue()
            raise
        self._metrics |= self._tracker.log_evaluation(evaluation)
        self._evaluated = self.changed = True

    def _rescue(self) -> None:
        if self.step and self.changed:
            self._metrics[UNEVALUATED] = 1.0
            self._save()
            self.saver.wait()
            log.info(f"Update {self.step} is saved. A resume begins with its evaluation.")

    def _fixed_batch_losses(self, recall: bool = False) -> dict[str, float]:
        if recall:
            self.state.recall(self.step)
        with self.state.averaged():
            phases = [phase.name for phase in self.settings.phases]
            return trials.fixed_batch_losses(self.state.passes, self.job.data, phases)

    def _save(self) -> None:
        self.saver.meta["totals"] = self._tracker.totals
        self.saver.meta |= code.for_checkpoint(self.job, self.ranks, self._fixed_batch_losses)
        with self._tracker.saving():
            self.saver.save(self.step, dict(self._metrics), self._batches.bookmark())
        self.changed = False
