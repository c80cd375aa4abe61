"""A run whose ranks a launcher has started: torchrun, accelerate or srun."""

import contextlib
import glob
import hashlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import psutil

from isotrain import trainer
from isotrain.commands import recovery
from isotrain.commands.claim import claim
from isotrain.config import Config
from isotrain.config.interpolations import fresh_run_dir, relocate
from isotrain.config.secrets import masked_text, variables
from isotrain.errors import (
    Died,
    Interrupted,
    LostPeer,
    OutOfMemory,
    Refused,
    RunFailed,
    Stuck,
    UserError,
)
from isotrain.launch import debugger, hardware, watchdog
from isotrain.launch.console import log
from isotrain.launch.failures import failure_of
from isotrain.launch.processes import exit_with_parent
from isotrain.launch.ranks import Ranks
from isotrain.launch.signals import catching_signals
from isotrain.runs.folder import RunFolder
from isotrain.runs.job import Job

_FAILURE = "failure.json"
# submitit's local executor counts no restarts, but a job that finds its own folder has had one.
_RESTARTED = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT", "SUBMITIT_LOCAL_JOB_ID")
_KINDS = {kind.__name__: kind for kind in (Died, OutOfMemory, Refused, Stuck)}
_TIME = re.compile(r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d\w*")


def join(config: Config, overrides: Sequence[str]) -> dict[str, Any]:
    """This process is one of a launcher's ranks. Rank 0 also does the parent's work."""
    device, size = hardware.choose_hardware(config)
    hardware.check_launcher_settings(config, size)
    ranks = Ranks(device, config.timeout)
    if ranks.rank:
        debugger.ignore_breakpoints()
    if "SLURM_PROCID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        _check_same_command(ranks.gather(list(map(masked_text, overrides))))
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent(os.getppid())  # an agent that is killed would leave its ranks training
        is_elastic = re.search(
            r"--nnodes[= ]\d+:", " ".join(psutil.Process(os.getppid()).cmdline())
        )
        if is_elastic and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            log.warning("No machine can join without TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 on all.")
    after_failure = any(ranks.gather(any(os.environ.get(n, "0") != "0" for n in _RESTARTED)))
    with contextlib.ExitStack() as stack:
        mine: Any = None
        if ranks.rank == 0:
            try:
                mine = stack.enter_context(_claim(config, overrides, after_failure))
            except (UserError, RunFailed) as error:
                mine = error
        shared = ranks.gather(mine)[0]
        if isinstance(shared, Exception):
            raise shared
        folder, job = mine or shared
        if job is not None and (signal_number := _train(job, ranks)):
            raise Interrupted(signal_number)
    # Only rank 0 knows a folder that was chosen for the user, and when all its files are written.
    config.run_dir = ranks.gather(str(folder.path))[0]
    return folder.summary


@contextlib.contextmanager
def _claim(config: Config, overrides: Sequence[str], after_failure: bool) -> Iterator[Any]:
    """Ranks that a launcher starts again go on in their folder, and learn why they ended."""
    launch, wanted = launch_id(overrides), config.run_dir or fresh_run_dir()
    earlier = _earlier_round(wanted, launch, after_failure) if launch else None
    with claim(relocate(config, earlier or wanted), overrides) as (folder, job):
        if job is not None:
            folder.update_summary({"launch": launch})
            recovery.use_layout_that_worked(job)
            if earlier and after_failure and (failure := stored_failure(folder)):
                recovery.restart_after(failure, job, launch)
                recovery.use_layout_that_worked(job)
            elif earlier:
                recovery.record(job, f"The launcher started {job.num_processes} rank(s).", launch)
            (folder.path / _FAILURE).unlink(missing_ok=True)
        yield folder, job


def _earlier_round(wanted: str, launch: str, after_failure: bool) -> str | None:
    """Each round chooses a folder anew, which is another one if it is named after the time."""
    pattern = glob.escape(wanted)
    if after_failure or "TORCHELASTIC_RUN_ID" in os.environ:
        pattern = pattern if os.path.exists(wanted) else _TIME.sub("*", pattern)
    for path in sorted(glob.glob(pattern), reverse=True):
        with contextlib.suppress(UserError, OSError):  # another run's may be damaged
            summary = RunFolder(path).summary
            ended = summary.get("status") in ("finished", "paused") and not after_failure
            if summary.get("launch") == launch and not ended:
                return path
    return None


def launch_id(overrides: Sequence[str]) -> str:
    """The same in each round of one torchrun, and each time that SLURM starts one job."""
    names = ("TORCHELASTIC_RUN_ID", "SUBMITIT_LOCAL_JOB_ID", "SLURM_JOB_ID")
    job = next(filter(None, map(os.environ.get, names)), None)
    command = [os.getppid() if job == "none" else job, *map(masked_text, overrides)]
    return hashlib.sha256(repr(command).encode()).hexdigest()[:8] if job else ""


def stored_failure(folder: RunFolder) -> RunFailed | None:
    stored = folder.read_json(_FAILURE)
    return _KINDS.get(stored["kind"], RunFailed)(stored["message"]) if stored else None


def _train(job: Job, ranks: Ranks) -> int:
    def store(failure: RunFailed) -> RunFailed:
        """For the next round. The first rank to fail has the cause."""
        if not (isinstance(failure, LostPeer) or (job.folder.path / _FAILURE).exists()):
            message = masked_text(str(failure), variables(job.config.plain()))
            with contextlib.suppress(UserError):  # the disk may be why it failed
                job.folder.write_json(
                    _FAILURE, {"kind": type(failure).__name__, "message": message}
                )
        return failure

    def end_stuck(report: str) -> None:
        print(f"Error: {store(Stuck(report))}", file=sys.stderr, flush=True)
        os._exit(1)

    guard = watchdog.guarding(ranks.rank, ranks.size, job.config.timeout, end_stuck)
    try:
        with catching_signals(), guard:
            _check_hosts(job, ranks)
            return job.on_rank(trainer.run, ranks)
    except Exception as error:
        raise store(failure_of(error, ranks.rank)) from None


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
