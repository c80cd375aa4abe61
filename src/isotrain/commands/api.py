"""`isotrain.train` and `isotrain.load`, for scripts, tests and notebooks."""

import contextlib
import functools
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain import paths
from isotrain.commands import train as training
from isotrain.config import Config, notebook
from isotrain.config.compose import compose
from isotrain.config.interpolations import fresh_run_dir
from isotrain.errors import Interrupted, RunFailed, UserError
from isotrain.launch.hardware import launcher_size
from isotrain.launch.signals import STOP_SIGNALS, catching_signals
from isotrain.launch.srun import join_tasks
from isotrain.launch.supervisor import Child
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
        _in_fresh_interpreter(config, overrides, vouched)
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


def _in_fresh_interpreter(config: Config, overrides: Sequence[str], vouched: Consent) -> None:
    """The caller may have threads, CUDA, Accelerate's state and a wandb run, and keeps them."""
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        child.send_signal(number)

    with tempfile.TemporaryDirectory() as scratch:
        env = {}
        if names := notebook.targets_in(config):
            notebook.save(names, file := Path(scratch, "definitions"))
            env[notebook.VARIABLE] = str(file)
        job = functools.partial(_train, config, list(overrides), vouched)
        child = Child(job, "The run's process", "fresh", prompts=True, env=env)
        try:
            heeded = [n for n in STOP_SIGNALS if signal.getsignal(n) != signal.SIG_IGN]
            with catching_signals(forward, heeded):
                child.error()
        finally:
            child.kill()
    if received:  # the run is saved, so the signal may now do what it would have done
        signal.raise_signal(received[0])
    child.result()


def _train(config: Config, overrides: list[str], vouched: Consent) -> None:
    sys.argv[:] = ["isotrain", "train", *overrides]  # the command that the run records
    consent.set(vouched)
    try:
        training.run(config, overrides)
    except (Interrupted, KeyboardInterrupt):
        advice = f"run_dir={config.run_dir} goes on with it."
        raise RunFailed(f"A signal stopped the run. {advice}") from None


@contextlib.contextmanager
def _environment_restored() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
