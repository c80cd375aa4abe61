"""The loop's one outlet for numbers. Rank 0 writes; on the other ranks the calls do nothing."""

import contextlib
import math
import shlex
from collections.abc import Iterator
from typing import Any

from torch import nn

from isotrain.launch.console import log
from isotrain.launch.ranks import Ranks
from isotrain.runs.job import Job
from isotrain.tracking import speed
from isotrain.tracking.loggers import Loggers
from isotrain.tracking.media import remove_media, save_media, with_class_names
from isotrain.tracking.metrics import MetricsFile, Row
from isotrain.tracking.plots import plot_curves
from isotrain.tracking.progress import Progress
from isotrain.tracking.totals import Totals
from isotrain.training.evaluation import Evaluation, can_sample
from isotrain.training.monitor import Monitor
from isotrain.training.phases import Outcome
from isotrain.training.sums import SAMPLES, TOKENS
from isotrain.training.timing import profiling

_PRIVATE = ("code", "environment", "earlier_result")  # digests that no logger gets


class Tracker:
    def __init__(
        self,
        job: Job,
        ranks: Ranks,
        model: nn.Module,
        done: int,
        monitor: Monitor,
        totals: dict[str, Any] | None = None,
    ) -> None:
        """`totals` are those that were saved with the checkpoint of update `done`."""
        self._totals = Totals(totals or {})
        # Without them the earlier updates are unknown, and a count from here on would mislead.
        self._counts_all = not done or bool(self._totals.counts)
        self.status = "interrupted"  # until the loop says otherwise
        self.stream_ended = False
        self.ended_by_loop = False  # a user's loop has left before the end
        self.unlogged: Row = {}  # metrics for the summary alone
        self._monitor = monitor
        self._job, self._ranks, self._step = job, ranks, done
        self._model, self._writes = model, ranks.rank == 0
        self._open = contextlib.ExitStack()
        self._profiler: Any = None

    @property
    def totals(self) -> dict[str, Any]:
        """For a checkpoint. They are equal on all ranks."""
        return self._totals.state()

    def __enter__(self) -> "Tracker":
        if not self._writes:
            return self
        config, folder, size = self._job.config, self._job.folder, self._ranks.size
        first_step = self._step + 1 if self._job.checkpoint else 0
        remove_media(folder.path, first_step)
        self._file = MetricsFile(folder.path / "metrics.jsonl", first_step - 1)
        self._open.callback(self._file.close)
        parameters = sum(p.numel() for p in self._model.parameters())
        folder.update_summary({"parameters": parameters, **self._summary()})
        trained = sum(p.numel() for p in self._model.parameters() if p.requires_grad)
        share = f"{trained:,} of " * (trained < parameters)
        log.info(
            f"Training {share}{parameters:,} parameters on {size} {self._job.device} "
            f"process{'es' * (size > 1)} ({config.sharding.strategy}, {config.precision}) "
            f"in {folder.path}" + (f", resuming after update {self._step}" if self._step else "")
        )
        if config.trainer.sample_tokens and not can_sample(self._model, self._job.data):
            log.warning("trainer.sample_tokens: unused without a tokenizer and `logits(tokens)`.")
        self._loggers = Loggers(config, folder, first_step)
        if config.trainer.profile:
            left = config.trainer.max_steps - self._step
            self._profiler = self._open.enter_context(profiling(folder.path / "trace.json", left))
        self._progress = Progress(self._step, config.trainer.max_steps)
        self._open.callback(self._progress.close)
        peak = speed.peak_flops(self._ranks.device, config.precision, config.tf32)
        self._speed = speed.Speedometer(self._model, peak and peak * size)
        return self

    def advance(self, step: int, outcome: Outcome, epoch: float | None = None) -> None:
        self._step = step
        if self._counts_all:
            self._totals.count(outcome.counts[SAMPLES], outcome.counts[TOKENS], epoch)
        self._totals.observe("loss", outcome.metrics.get("loss"))
        self._totals.observe("grad_norm", outcome.grad_norm)
        if self._writes:
            self._speed.count(outcome.counts[SAMPLES], outcome.counts[TOKENS])
            self._progress.advance(step)
            if self._profiler:
                self._profiler.step()

    def log_update(self, row: Row) -> None:
        row = row | self._totals.take_spread()
        if not self._writes:
            return
        rates = self._speed.read()
        self._log(row | rates | {"peak_memory": speed.peak_memory(self._ranks.device)})
        unit = "tokens" if "tokens_per_second" in rates else "samples"
        text = f"loss {row['train/loss']:.4f}  lr {row['lr']:.2e}  norm {row['grad_norm']:.2f}"
        text += f"  {rates[f'{unit}_per_second']:,.0f} {unit}/s"
        text += f"  {row['skipped_updates']} skipped" if row.get("skipped_updates") else ""
        self._progress.show(self._step, text)

    def log_evaluation(self, evaluation: Evaluation) -> dict[str, float]:
        """Returns its metrics."""
        if not self._writes:
            return evaluation.metrics
        if row := evaluation.metrics:
            self._log(row)
            log.info(f"step {self._step}  " + "  ".join(f"{k} {v:.4f}" for k, v in row.items()))
        for name, item in evaluation.media.items():
            item = with_class_names(item, self._job.data.info.get("classes"))
            file = save_media(self._job.folder.path, self._step, name, item)
            self._loggers.call("log_media", self._step, name, item)
            log.info(f"{name}: {item[:300]!r}" if isinstance(item, str) else f"{name}: {file}")
        self._speed.restart()
        return evaluation.metrics

    def _log(self, row: Row) -> None:
        row = self._totals.counts | row
        self._file.append({"step": self._step, **row})
        self._loggers.log(self._step, row)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Wraps a save, so that a checkpoint is never ahead of the metrics on disk."""
        if self._writes:
            self._file.sync()
            self._job.folder.update_summary(self._summary())
        yield
        if self._writes:
            self._speed.restart()

    def _summary(self) -> Row:
        latest = {name: value for row in self._file.rows for name, value in row.items()}
        latest |= {name: x if math.isfinite(x) else None for name, x in self.unlogged.items()}
        ends = self._monitor.out_of_patience, self.stream_ended, self.ended_by_loop
        return {
            "step": self._step,
            **self._totals.counts,
            **{k: v for k, v in latest.items() if k.startswith(("train/", "val/", "skipped"))},
            "best": self._monitor.best,
            "best_step": self._monitor.best_step,
            "stopped_early": any(ends),
            **({"stream_ended": True} if self.stream_ended else {}),
        }

    def __exit__(self, failure: type | None, *_: object) -> None:
        peak = speed.peak_memory(self._ranks.device)
        peak = peak if failure else max(self._ranks.gather(peak))
        if not self._writes:
            return
        folder = self._job.folder
        status = "failed" if failure and issubclass(failure, Exception) else self.status
        summary = {**self._summary(), "peak_memory": peak, "status": status}
        # On a full disk, the first error is the one to show.
        with self._open, contextlib.suppress(Exception) if failure else contextlib.nullcontext():
            folder.update_summary({**summary, "status": "running"})
            plot_curves(self._file.rows, folder.path / "curves.png")
            folder.update_summary(summary, drop="earlier_result" if status == "finished" else None)
        shared = {k: v for k, v in (folder.summary | summary).items() if k not in _PRIVATE}
        self._loggers.call("finish", shared)
        if folder.summary.get("is_replay"):  # its folder is about to go
            return
        if status == "paused":
            log.info(f"Paused. To go on: isotrain resume {shlex.quote(str(folder.path))}")
        elif status == "finished":
            if self.stream_ended:
                length = self._job.config.trainer.max_steps
                log.warning(f"The stream ended after {self._step} of {length} updates.")
            if (monitor := self._monitor).out_of_patience:
                log.info(
                    f"Stopped early: {monitor.name} has had no new best in {monitor.waited} "
                    f"evaluation(s). The final weights are the best, of update {monitor.best_step}."
                )
            log.info(f"Finished. The weights, curves and metrics are in {folder.path}")
