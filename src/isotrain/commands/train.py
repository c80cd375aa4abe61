"""`isotrain resume`, and the way into training that every entry point shares."""

import os
from collections.abc import Sequence
from typing import Any

from isotrain.commands import command_parser, mirror, slurm
from isotrain.commands.execute import execute
from isotrain.config import Config
from isotrain.launch import console, hardware, srun
from isotrain.runs import migrate
from isotrain.runs.folder import RunFolder
from isotrain.runs.naming import read_variables
from isotrain.runs.resume import reopen


def run(config: Config, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Train what was composed from conf/, or go on with it. Returns the summary."""
    folder = RunFolder(config.run_dir or os.devnull)
    if (saved := folder.config_to_keep()) and folder.is_from_earlier_revision:
        vars(config).update(vars(migrate.keep_defaults(config, saved, overrides)))
    return start(config, overrides)


def start(config: Config, overrides: Sequence[str]) -> dict[str, Any]:
    """Here, or on a cluster."""
    hardware.configure_torch()
    srun.join_tasks()
    console.setup(speaks=os.environ.get("RANK", "0") == "0")
    read_variables(config)
    if config.cluster.executor != "none" and hardware.launcher_size() is None:
        return slurm.submit(config, overrides)
    return execute(config, overrides)


def resume(arguments: list[str]) -> None:
    args = command_parser("resume", takes_run=True).parse_intermixed_args(arguments)
    is_url = "://" in args.run_dir
    saved = mirror.stored_config(args.run_dir) if is_url else RunFolder(args.run_dir).config()
    start(reopen(saved, args.overrides, args.config_dir), args.overrides)
