"""The loop's one outlet for numbers. Rank 0 writes; on the other ranks the calls do nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from isotrain.launch.console import log
from isotrain.launch.ranks import Ranks
from isotrain.runs.job import Job
from isotrain.tracking import speed
from isotrain.tracking.metrics import MetricsFile, Row
from isotrain.tracking.plots import plot_curves
from isotrain.tracking.progress import Progress
from isotrain.tracking.wandb_run import WandbRun


class Tracker:
    def __init__(self, job: Job, ranks: Ranks, model: nn.Module, done: int) -> None:
        self.finished = False
        self._job, self._ranks, self._step = job, ranks, done
        self._model, self._writes = model, ranks.rank == 0
        self._open = contextlib.ExitStack()
        self._wandb: WandbRun | None = None
        self._profiler: Any = None

    def __enter__(self) -> "Tracker":
        if not self._writes:
            return self
        config, folder, size = self._job.config, self._job.folder, self._ranks.size
        self._file = MetricsFile(folder.path / "metrics.jsonl", self._step)
        self._open.callback(self._file.close)
        parameters = sum(p.numel() for p in self._model.parameters())
        folder.update_summary({"parameters": parameters, **self._summary()})
        log.info(
            f"Training {parameters:,} parameters on {size} {self._job.device} "
            f"process{'es' * (size > 1)} ({config.sharding.strategy}, {config.precision}) "
            f"in {folder.path}" + (f", resuming after update {self._step}" if self._step else "")
        )
        if config.logger.backend == "wandb":
            names = {k: getattr(config.logger, k) for k in ("project", "entity", "group", "tags")}
            names |= {"name": config.logger.name or folder.path.name, "id": folder.summary["id"]}
            self._wandb = WandbRun(folder.path, config=config.plain(), **names)
        if config.trainer.profile:
            self._profiler = self._open.enter_context(self._profile())
        self._progress = Progress(self._step, config.trainer.max_steps)
        self._open.callback(self._progress.close)
        peak = speed.peak_flops(self._ranks.device, config.precision)
        self._speed = speed.Speedometer(self._model, peak and peak * size)
        return self

    def _profile(self) -> torch.profiler.profile:
        """Three updates, after the slow first two where the run is long enough."""
        left = self._job.config.trainer.max_steps - self._step
        file = str(self._job.folder.path / "trace.json")
        return torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=0, warmup=2 * (left >= 5), active=3, repeat=1),
            on_trace_ready=lambda profile: profile.export_chrome_trace(file),
        )

    def advance(self, step: int, samples: float, tokens: float) -> None:
        self._step = step
        if self._writes:
            self._speed.count(samples, tokens)
            self._progress.advance(step)
            if self._profiler:
                self._profiler.step()

    def log_update(self, row: Row) -> None:
        if not self._writes:
            return
        rates = self._speed.read()
        self._log(row | rates | {"peak_memory": speed.peak_memory(self._ranks.device)})
        unit = "tokens" if "tokens_per_second" in rates else "samples"
        text = f"loss {row['train/loss']:.4f}  lr {row['lr']:.2e}  norm {row['grad_norm']:.2f}"
        text += f"  {rates[f'{unit}_per_second']:,.0f} {unit}/s"
        text += f"  {row['skipped_updates']} skipped" if row.get("skipped_updates") else ""
        self._progress.show(self._step, text)

    def log_evaluation(self, row: Row) -> None:
        if self._writes:
            self._log(row)
            log.info(f"step {self._step}  " + "  ".join(f"{k} {v:.4f}" for k, v in row.items()))
            self._speed.restart()

    def _log(self, row: Row) -> None:
        self._file.append({"step": self._step, **row})
        if self._wandb:
            self._wandb.log({"step": self._step, **row})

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
        return {"step": self._step} | {k: v for k, v in latest.items() if "/" in k or "skip" in k}

    def __exit__(self, failure: type | None, *_: object) -> None:
        peak = speed.peak_memory(self._ranks.device)
        peak = peak if failure else max(self._ranks.gather(peak))
        if not self._writes:
            return
        folder, status = self._job.folder, "finished" if self.finished else "interrupted"
        status = "failed" if failure and issubclass(failure, Exception) else status
        summary = {**self._summary(), "peak_memory": peak, "status": status}
        # On a full disk, the first error is the one to show.
        with self._open, contextlib.suppress(Exception) if failure else contextlib.nullcontext():
            folder.update_summary({**summary, "status": "running"})
            plot_curves(self._file.rows, folder.path / "curves.png")
            folder.update_summary(summary)
        if self._wandb:
            self._wandb.finish(folder.summary)
        if self.finished:
            log.info(f"Finished. The weights, curves and metrics are in {folder.path}")
