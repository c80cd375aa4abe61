"""`isotrain.train` and `isotrain.load`, for scripts, tests and notebooks."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain import paths
from isotrain.commands import isolated
from isotrain.commands import train as training
from isotrain.config.compose import compose
from isotrain.config.interpolations import fresh_run_dir
from isotrain.errors import UserError
from isotrain.launch.hardware import launcher_size
from isotrain.launch.srun import join_tasks
from isotrain.runs import code
from isotrain.runs.folder import RunFolder
from isotrain.runs.naming import name_after
from isotrain.runs.trust import Consent, consent, consenting
from isotrain.tracking.metrics import read_rows

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Run:
    path: Path
    summary: dict[str, Any] = field(repr=False)  # summary.json
    metrics: list[dict[str, Any]] = field(repr=False)  # the rows of metrics.jsonl

    def __fspath__(self) -> str:
        return str(self.path)


def train(*overrides: str, config_dir: str | os.PathLike | None = None, trust: bool = False) -> Run:
    """Do what `python train.py` does with these overrides, and return the run.

    A mistake raises `UserError`, and a run that fails `RunFailed`.
    """
    if wrong := [override for override in overrides if not isinstance(override, str)]:
        raise UserError(f"Pass each override as a string, like 'seed=1', not {wrong[0]!r:.80}.")
    vouched = Consent(trust, None if config_dir is None else os.fspath(config_dir), overrides)
    config = compose(overrides, vouched.config_dir)
    paths.extend_sys_path()
    name_after(config, [] if config.run_dir else overrides)
    config.run_dir = config.run_dir or fresh_run_dir()
    join_tasks()
    if launcher_size() is None:
        isolated.run(config, overrides, vouched)
    else:  # this process is a rank, and its process group cannot be made twice
        with _environment_restored(), consenting(vouched):
            training.run(config, overrides)
    folder = RunFolder(config.run_dir)
    return Run(folder.path, folder.summary, read_rows(folder.path / "metrics.jsonl"))


def load(
    run_dir: str | os.PathLike, checkpoint: str | int | None = None, *, trust: bool = False
) -> "nn.Module":
    """A run's plain model, on the CPU and in eval mode. `checkpoint` is last, best or a step.

    The default is its final weights. `trust` lets a run from elsewhere call any code that it names.
    """
    folder = RunFolder(os.fspath(run_dir))
    with _environment_restored(), consenting(Consent(trust or consent.get().trust)):
        from isotrain.training.seeds import generators_restored

        with generators_restored():  # some libraries draw as they are imported
            from isotrain.runs.weights import plain_model, select_weights

            config = folder.config()
            code.warn_of_edits(folder)
            return plain_model(config, folder, select_weights(folder, checkpoint))


@contextlib.contextmanager
def _environment_restored() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
