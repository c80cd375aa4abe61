"""Run a job in a fresh interpreter, for a caller whose own process must stay as it is.

The caller may have started threads or CUDA, and has its own generators, Accelerate state and wandb
run.
"""

import functools
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from isotrain.config import Config, notebook
from isotrain.errors import Interrupted, RunFailed
from isotrain.launch.signals import STOP_SIGNALS, catching_signals
from isotrain.launch.supervisor import Child
from isotrain.runs import trust


def run(config: Config, overrides: Sequence[str], consent: trust.Consent) -> None:
    """Return when the job has ended, or raise its error."""
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        child.send_signal(number)

    with tempfile.TemporaryDirectory() as scratch:
        env = {}
        if names := notebook.targets_in(config):
            notebook.save(names, file := Path(scratch, "definitions"))
            env[notebook.VARIABLE] = str(file)
        job = functools.partial(_train, config, list(overrides), consent)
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


def _train(config: Config, overrides: list[str], consent: trust.Consent) -> None:
    sys.argv[:] = ["isotrain", "train", *overrides]  # the command that the run records
    trust.consent.set(consent)
    try:
        from isotrain.commands import train

        train.run(config, overrides)
    except (Interrupted, KeyboardInterrupt):
        advice = f"run_dir={config.run_dir} goes on with it."
        raise RunFailed(f"A signal stopped the run. {advice}") from None
