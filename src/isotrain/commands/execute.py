"""A run from start to end, as its parent sees it: claim the folder, launch, restart."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from isotrain.commands import recovery
from isotrain.commands.claim import claim
from isotrain.config import Config
from isotrain.config.interpolations import relocate
from isotrain.errors import Fault, Interrupted, RunFailed
from isotrain.launch import console, hardware
from isotrain.launch.signals import stop_requested
from isotrain.runs.job import Job
from isotrain.runs.naming import new_id

# torch takes seconds to import, so it waits until the checks that need none have passed.
if TYPE_CHECKING:
    from isotrain.launch.ranks import Ranks


def execute(config: Config, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Train here, on workers of our own or as one of a launcher's ranks. Returns the summary."""
    console.setup(speaks=os.environ.get("RANK", "0") == "0")
    if hardware.launcher_size() is not None:
        from isotrain.commands import launcher

        return launcher.join(config, overrides)
    launch = new_id()
    while True:
        with claim(config, overrides) as (folder, job):
            if job is None:
                return folder.result(config.trainer.max_steps) or folder.summary

            from isotrain.trainer import run

            recovery.use_layout_that_worked(job)
            try:
                if signal_number := job.launch(functools.partial(_recorded, run), saves=True):
                    raise Interrupted(signal_number)
                return folder.summary
            except RunFailed as failure:
                if stop_requested() and isinstance(failure, Fault):
                    raise Interrupted(stop_requested()) from None
                recovery.restart_after(failure, job, launch)
        config = relocate(config, folder.path)


def _recorded(function: Callable[[Job, "Ranks"], int], job: Job, ranks: "Ranks") -> int:
    with contextlib.nullcontext() if ranks.rank else console.recording(job.folder.log):
        return function(job, ranks)
