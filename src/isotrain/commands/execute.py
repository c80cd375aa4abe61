"""A run from start to end, as its parent sees it: claim the folder, launch, report."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from isotrain.commands.claim import claim
from isotrain.config import Config
from isotrain.errors import Interrupted
from isotrain.launch import console, hardware
from isotrain.runs.job import Job

# torch takes seconds to import, so it waits until the checks that need none have passed.
if TYPE_CHECKING:
    from isotrain.launch.ranks import Ranks


def execute(config: Config, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Train here, on workers of our own or as one of a launcher's ranks. Returns the summary."""
    console.setup(speaks=os.environ.get("RANK", "0") == "0")
    if hardware.launcher_size() is not None:
        from isotrain.commands import launcher

        return launcher.join(config, overrides)
    with claim(config, overrides) as (folder, job):
        if job is not None:
            from isotrain.trainer import run

            if signal_number := job.launch(functools.partial(_recorded, run), saves=True):
                raise Interrupted(signal_number)
        return folder.summary if job else folder.result(config.trainer.max_steps) or folder.summary


def _recorded(function: Callable[[Job, "Ranks"], int], job: Job, ranks: "Ranks") -> int:
    with contextlib.nullcontext() if ranks.rank else console.recording(job.folder.log):
        return function(job, ranks)
