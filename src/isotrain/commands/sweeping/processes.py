"""Each trial has a process of its own, forked from a parent that has paid for the imports."""

import functools
import importlib
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from isotrain.commands import slurm
from isotrain.commands.train import run
from isotrain.config import Config
from isotrain.errors import UserError, describe
from isotrain.launch import console, hardware, supervisor
from isotrain.launch.signals import STOP_SIGNALS, stop_requested
from isotrain.runs.folder import RunFolder, folder_for_checks
from isotrain.runs.job import Job, prepare
from isotrain.zero.torch_internals import DYNAMO


def preload() -> None:
    for name in (DYNAMO, "isotrain.trainer", "matplotlib.figure"):
        importlib.import_module(name)


def start(function: Callable[..., None], *args: Any) -> supervisor.Child:
    """`function(*args)` in a process that dies with the sweep, and whose crash the sweep survives.

    The sweep's own process never starts CUDA, threads or a user's code, so it can always fork.
    """
    method: Any = "fork" if sys.platform == "linux" else "spawn"
    return supervisor.Child(functools.partial(_call, function, args), "The process", method)


def _call(function: Callable[..., None], args: tuple[Any, ...]) -> None:
    for number in STOP_SIGNALS:  # until it trains, it has nothing to save
        signal.signal(number, signal.SIG_DFL)
    if not stop_requested():
        function(*args)


def check(configs: dict[str, Config], parallel: int) -> None:
    """Check each labelled config against the machine, the constructors and the data."""
    console.setup(speaks=False)
    _take_gpus(next(iter(configs.values())), 0, parallel)
    for label, config in configs.items():
        try:
            if config.cluster.executor == "none":
                with folder_for_checks(config):
                    job = prepare(Job(config, *hardware.choose_hardware(config)))
            else:
                job = slurm.check(config)
            began = RunFolder(config.run_dir).read_json("data.json") if config.run_dir else {}
            if began and began["fingerprint"] != job.data.fingerprint:
                raise UserError("the data has changed since the sweep began. Name a new sweep.dir.")
        except Exception as error:
            raise UserError(f"With {label}: {describe(error)}") from None


def train(
    config: Config,
    overrides: list[str],
    output: Path,
    slot: int,
    parallel: int,
    begin: Callable[[Config, list[str]], Any] = run,
) -> None:
    with open(output, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    _take_gpus(config, slot, parallel)
    if config.cluster.executor == "none" and parallel > 1:
        _, ranks = hardware.choose_hardware(config)
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, hardware.cores() // parallel // ranks)))
        if sys.platform == "linux" and len(cores := sorted(os.sched_getaffinity(0))) >= parallel:
            os.sched_setaffinity(0, cores[slot::parallel])
    begin(config, overrides)


def _take_gpus(config: Config, slot: int, parallel: int) -> None:
    cluster = config.cluster
    here = cluster.executor == "none" or (cluster.executor == "local" and cluster.gpus_per_node)
    if (
        here
        and config.device in ("auto", "cuda")
        and parallel > 1
        and (count := torch.cuda.device_count())
    ):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu_share(visible.split(",")[:count], slot, parallel)


def gpu_share(gpus: list[str], slot: int, parallel: int) -> str:
    if not (each := len(gpus) // parallel):
        raise UserError(f"sweep.parallel={parallel} needs a GPU each, and there are {len(gpus)}.")
    return ",".join(gpus[slot * each : (slot + 1) * each])
