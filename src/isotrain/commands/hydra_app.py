"""`train.py` as a Hydra app: single runs and `-m`. Imports no torch until a job is valid."""

import argparse
import math
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Glob
from hydra.types import RunMode
from omegaconf import DictConfig

from isotrain.commands import train as training
from isotrain.config import Config
from isotrain.config.compose import explained, hydra_run_dir, searching, to_config
from isotrain.config.overrides import MOST_POINTS, is_sweep, parse_override, quote, quote_paths
from isotrain.config.secrets import masked_text
from isotrain.errors import (
    Interrupted,
    RunFailed,
    UserError,
    describe,
    headline,
    plain_errors,
    suggest,
)
from isotrain.launch import console, srun
from isotrain.launch.signals import stop_requested
from isotrain.paths import CONF, conf_folders
from isotrain.runs import trust
from isotrain.runs.naming import name_after

_FLAGS_WITH_VALUES = "--cfg -c --package -p --config-path -cp --config-name -cn --config-dir -cd"
_FLAGS_WITH_VALUES += " --info -i --experimental-rerun"
_ONE_FOLDER = "Several jobs cannot share one run_dir. Set hydra.sweep.dir=... in its place."

# Hydra gives a job no way to hear from the jobs before it, and shows only the first failure.
_run_dirs: set[str] = set()
_failures: list[str] = []


def main(arguments: list[str]) -> None:
    """`isotrain train`."""
    sys.argv[1:] = arguments
    run(hydra.main(str(CONF), "train", version_base="1.3")(train))


@plain_errors()
def run(main: Callable[[], object]) -> None:
    """Call a function under `@hydra.main`, with paths as typed and errors put plainly."""
    srun.join_tasks()
    console.setup(speaks=os.environ.get("RANK", "0") == "0")
    sweeping = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(sys.argv))
    flags, overrides = [], []
    for previous, argument in zip(sys.argv, sys.argv[1:], strict=False):
        if argument.startswith("-") or previous in _FLAGS_WITH_VALUES.split():
            flags.append(argument)
        else:
            overrides.append(quote_paths(argument, sweeping))
    fixed_dir = any(o.startswith("run_dir='") and not set(o) & set("$,") for o in overrides)
    if sweeping and fixed_dir and any(map(is_sweep, overrides)):
        raise UserError(_ONE_FOLDER)
    if sweeping:
        _check_size(overrides)
    if sweeping and os.environ.get("RANK", "0") != "0":
        # Each of a launcher's ranks would date a sweep folder of its own; only rank 0's is used.
        scratch = tempfile.TemporaryDirectory()
        overrides.append(f"hydra.sweep.dir={quote(scratch.name)}")
    ours = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    ours.add_argument("--trust", action="store_true")
    ours.add_argument("--config-dir", "-cd")
    asked, _ = ours.parse_known_args([flag for flag in flags if flag != "-c"])
    trust.consent.set(trust.Consent(asked.trust, asked.config_dir, overrides))
    # argparse refuses overrides on both sides of a flag.
    sys.argv[1:] = overrides + [flag for flag in flags if flag != "--trust"]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra would print the error and exit by itself
    try:
        with searching(conf_folders(asked.config_dir)), explained(overrides):
            main()
    except Exception:
        if not _failures:
            raise
        raise RunFailed("\n  ".join([f"{len(_failures)} job(s) failed:", *_failures])) from None


def _check_size(overrides: list[str]) -> None:
    """Hydra lists all jobs before it starts one."""
    parsed = filter(None, map(parse_override, overrides))
    lists = [p for p in parsed if p.is_discrete_sweep() and not isinstance(p.value(), Glob)]
    if math.prod(len(list(p.sweep_iterator())) for p in lists) > MOST_POINTS:
        keys = " x ".join(p.key_or_group for p in lists)
        raise UserError(f"{keys} makes over {MOST_POINTS:,} jobs, which is the limit.")


def train(composed: DictConfig) -> float | None:
    """Run one job. Returns `optimized_metric`, for Hydra's sweepers."""
    settings = HydraConfig.get()
    overrides = list(settings.overrides.task)
    if settings.mode != RunMode.MULTIRUN:
        with plain_errors():  # here, or Hydra would add a line of its own
            config = _job_config(composed, overrides)
            if hydra_run_dir() not in (None, config.run_dir):
                console.log.info("run_dir, not hydra.run.dir, names the run's folder.")
            return _optimized(config, training.run(config, overrides))
    if (listing := Path(settings.sweep.dir, "multirun.yaml")).exists():  # Hydra's record, as typed
        listing.write_text(
            "\n".join(map(masked_text, listing.read_text("utf-8").split("\n"))), "utf-8"
        )
    try:
        config = _job_config(composed, overrides, group=Path(settings.sweep.dir).name)
        if config.run_dir in _run_dirs:
            raise UserError(_ONE_FOLDER)
        _run_dirs.add(str(config.run_dir))
        value = _optimized(config, training.run(config, overrides))
        if signal_number := stop_requested():  # it came in the last update, so the job finished
            raise Interrupted(signal_number)
    except Interrupted as stop:
        # The run is saved, so a launcher's own handler may act: submitit's requeues the job.
        if stop.signal_number != signal.SIGINT and callable(signal.getsignal(stop.signal_number)):
            signal.raise_signal(stop.signal_number)
        raise
    except Exception as error:
        print(text := describe(error), file=sys.stderr)
        _failures.append(f"#{settings.job.num} {' '.join(overrides)}: {headline(text)}")
        raise
    return value


def _job_config(composed: DictConfig, overrides: list[str], group: str | None = None) -> Config:
    runtime = HydraConfig.get().runtime
    config = to_config(composed, runtime.choices)
    name_after(config, [] if composed.get("run_dir") else overrides, group)
    config.run_dir = config.run_dir or runtime.output_dir
    return config


def _optimized(config: Config, summary: dict[str, Any]) -> float | None:
    name = config.optimized_metric
    # A queued run has no results yet, and one without validation data has no val/loss.
    if name not in summary and summary.get("status") == "finished" and name != "val/loss":
        numbers = [key for key, value in summary.items() if type(value) in (int, float)]
        raise UserError(
            f"optimized_metric={name}: the run has finished, and has no such metric. "
            f"{suggest(name, numbers)}"
        )
    return summary.get(name)
