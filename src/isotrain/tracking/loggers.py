"""The logger contract, and all of a run's loggers behind one door."""

import logging
import math
from typing import Any, Protocol

from isotrain.config import Config, targets
from isotrain.errors import UserError, one_line
from isotrain.runs.folder import RunFolder
from isotrain.tracking import wandb_run
from isotrain.training.reports import Media

log = logging.getLogger(__name__)

INJECTED = ("run_dir", "run_id", "config", "first_step")


class Logger(Protocol):
    """A `_target_` under `logger`, built on rank 0. Only `log` is needed; do not inherit.

    The constructor receives those of these that it names: `run_dir`, `run_id`, `config` (a plain
    dict), and `first_step`, from which on a resumed run logs its steps again.
    """

    def log(self, step: int, metrics: dict[str, float]) -> None:
        """One row. A step may have two: its update's and its evaluation's."""

    def log_media(self, step: int, name: str, item: Media) -> None:
        """A `str`, a Pillow image, or a `Table` of training/reports.py."""

    def finish(self, summary: dict[str, Any]) -> None:
        """With summary.json, whose `status` says how the run ended."""


def check_loggers(config: Config) -> None:
    for key, node in config.logger.nodes.items():
        targets.check(node, key, injected=INJECTED)
    wandb_run.check_arguments(config.logger)


class Loggers:
    """A call that fails is reported once, and ends neither the run nor that logger."""

    def __init__(self, config: Config, folder: RunFolder, first_step: int) -> None:
        values = folder.path, folder.summary["id"], config.stored(), first_step
        injected = dict(zip(INJECTED, values, strict=True))
        self._loggers, self._reported = {}, set[tuple[str, str]]()
        for key, node in config.logger.nodes.items():
            self._loggers[key] = targets.instantiate(node, key, **injected)
            if not hasattr(self._loggers[key], "log"):
                raise UserError(f"{key}: {node['_target_']} has no method log(step, metrics).")
        if config.logger.backend == "wandb":
            self._loggers["wandb"] = wandb_run.WandbRun(folder, config)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self.call("log", step, {name: x for name, x in metrics.items() if math.isfinite(x)})

    def call(self, method: str, *arguments: Any) -> None:
        for key, logger in self._loggers.items():
            try:
                if hasattr(logger, method):
                    getattr(logger, method)(*arguments)
            except Exception as error:
                if (key, method) not in self._reported:
                    self._reported.add((key, method))
                    log.warning(f"{key} failed in {method}, and the run goes on: {one_line(error)}")
