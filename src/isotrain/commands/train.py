"""`isotrain resume`, and the way into training that every entry point shares."""

import os
from collections.abc import Sequence
from typing import Any

from isotrain.commands import command_parser, slurm
from isotrain.commands.execute import execute
from isotrain.config import Config
from isotrain.config.saved import apply_overrides
from isotrain.launch import console, hardware
from isotrain.runs.folder import RunFolder
from isotrain.runs.naming import read_variables
from isotrain.runs.resume import reopen_layout


def run(config: Config, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Train, or go on training, here or on a cluster. Returns the summary."""
    hardware.configure_torch()
    console.setup(speaks=os.environ.get("RANK", "0") == "0")
    asks_for_steps = any(override.startswith("trainer.max_steps=") for override in overrides)
    for key in ("epochs", "max_tokens"):
        if asks_for_steps and getattr(config.trainer, key):
            console.log.warning(f"trainer.{key} replaces trainer.max_steps, unless it is null.")
    read_variables(config)
    if config.cluster.executor != "none" and hardware.launcher_size() is None:
        return slurm.submit(config, overrides)
    return execute(config, overrides)


def resume(arguments: list[str]) -> None:
    args = command_parser("resume", takes_run=True).parse_intermixed_args(arguments)
    saved = RunFolder(args.run_dir).config()
    saved.trainer.pause_at = None
    reopen_layout(saved, args.overrides)
    run(apply_overrides(saved, args.overrides, args.config_dir), args.overrides)
