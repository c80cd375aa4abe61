"""A run whose ranks a launcher has started: torchrun, accelerate or srun."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from isotrain import trainer
from isotrain.commands.claim import claim
from isotrain.config import Config
from isotrain.config.secrets import masked_text
from isotrain.errors import Interrupted, RunFailed, UserError
from isotrain.launch import debugger, hardware
from isotrain.launch.failures import explain_failure
from isotrain.launch.ranks import Ranks
from isotrain.launch.signals import catching_signals
from isotrain.runs.job import Job


def join(config: Config, overrides: Sequence[str]) -> dict[str, Any]:
    """This process is one of a launcher's ranks. Rank 0 also does the parent's work."""
    device, size = hardware.choose_hardware(config)
    hardware.check_launcher_settings(config, size)
    ranks = Ranks(device, config.timeout)
    if ranks.rank:
        debugger.ignore_breakpoints()
    if "SLURM_PROCID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        _check_same_command(ranks.gather(list(map(masked_text, overrides))))
    with contextlib.ExitStack() as stack:
        mine: Any = None
        if ranks.rank == 0:
            try:
                mine = stack.enter_context(claim(config, overrides))
            except UserError as error:
                mine = error
        shared = ranks.gather(mine)[0]
        if isinstance(shared, UserError):
            raise shared
        folder, job = mine or shared
        if job is not None:
            try:
                with catching_signals():
                    _check_hosts(job, ranks)
                    signal_number = job.on_rank(trainer.run, ranks)
            except Exception as error:
                raise RunFailed(explain_failure(error, ranks.rank)) from None
            if signal_number:
                raise Interrupted(signal_number)
    # Only rank 0 knows a folder that was chosen for the user, and when all its files are written.
    config.run_dir = ranks.gather(str(folder.path))[0]
    return folder.summary


def _check_same_command(overrides: list[list[str]]) -> None:
    for other in (own for own in overrides if own != overrides[0]):
        raise UserError(
            f"srun's tasks form one run, but they got other overrides: {overrides[0]} and {other}. "
            "For separate runs, start each as `env -u SLURM_PROCID python train.py ...`."
        )


def _check_hosts(job: Job, ranks: Ranks) -> None:
    """Every rank must see the folder that rank 0 wrote, and the data that rank 0 read."""
    run_ids = ranks.gather(job.folder.summary.get("id"))
    if blind := [rank for rank, seen in enumerate(run_ids) if seen != run_ids[0]]:
        raise UserError(
            f"Rank {blind[0]} does not see the run that rank 0 wrote to {job.folder.path}. "
            "run_dir must be on a disk that all hosts share."
        )
    try:
        fingerprint, problem = job.data.fingerprint, "The content differs."
    except UserError as error:
        fingerprint, problem = None, str(error)
    seen = ranks.gather((fingerprint, problem))
    if others := [rank for rank in range(ranks.size) if seen[rank] != seen[0]]:
        raise UserError(
            f"Rank {others[0]} does not see the data that rank 0 read. {seen[others[0]][1]}\n"
            "Put it on a shared disk, or copy it to the same path on every host."
        )
