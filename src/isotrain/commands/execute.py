"""A run from start to end, as its parent sees it: claim the folder, launch, report."""

import contextlib
import functools
import math
import os
import reprlib
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any

from isotrain.commands.resolve import resolve
from isotrain.config import Config, interpolations, targets
from isotrain.config.interpolations import relocate
from isotrain.errors import Interrupted, RunFailed, UserError, describe
from isotrain.files import writing
from isotrain.launch import console, debugger, hardware
from isotrain.launch.console import log
from isotrain.runs import resume
from isotrain.runs.folder import RunFolder
from isotrain.runs.job import Job
from isotrain.runs.naming import new_id
from isotrain.runs.provenance import provenance

# torch takes seconds to import, so it waits until the checks that need none have passed.
if TYPE_CHECKING:
    from isotrain.launch.ranks import Ranks

_COMMAND = shlex.join(sys.argv)  # as typed, before paths are quoted for Hydra


def execute(config: Config, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Train here, on workers of our own or as one of a launcher's ranks. Returns the summary."""
    console.setup(speaks=os.environ.get("RANK", "0") == "0")
    if hardware.launcher_size() is not None:
        return _join_launcher(config, overrides)
    with claim(config, overrides) as (folder, job):
        if job is not None:
            from isotrain.trainer import train

            if signal_number := job.launch(functools.partial(_recorded, train), saves=True):
                raise Interrupted(signal_number)
        return folder.summary if job else folder.result(config.trainer.max_steps) or folder.summary


def _recorded(function: Callable[[Job, "Ranks"], int], job: Job, ranks: "Ranks") -> int:
    with contextlib.nullcontext() if ranks.rank else console.recording(job.folder.log):
        return function(job, ranks)


@contextlib.contextmanager
def claim(config: Config, overrides: Sequence[str]) -> Iterator[tuple[RunFolder, Job | None]]:
    """Hold the run's folder, and record how the run ends. There is no job if it is finished."""
    folder = RunFolder(config.run_dir) if config.run_dir else RunFolder.fresh()
    folder.check_writable()
    config, notes = relocate(config, folder.path), []
    with contextlib.ExitStack() as stack:
        with folder.starting(stack):  # before the data is built, which may write there
            saved = None if folder.failed_at_start() else folder.saved_config()
            job = resolve(config, saved, check_memory=True)
        if saved:
            from isotrain.checkpoint import find_checkpoint

            began_with = folder.read_json("data.json").get("fingerprint", job.data.fingerprint)
            same_data = began_with == job.data.fingerprint
            result = folder.result(job.config.trainer.max_steps)
            saved = resume.as_it_finished(saved, result)
            notes = resume.check_resume(job.config, saved, same_data, overrides)
            if result or folder.is_paused(config):
                paused = f"{folder.path} is paused. trainer.pause_at=null continues it."
                log.info(resume.finished_note(folder.path, result) if result else paused)
                yield folder, None
                return
            job.checkpoint = find_checkpoint(folder.path)
            if job.checkpoint:
                job.revision = folder.summary.get("revision", 1)
                notes += _other_machine(job, folder.summary)
            if job.checkpoint is None and (folder.path / "model.safetensors").exists():
                raise UserError(
                    f"{folder.path} has weights but no checkpoint, so going on would start again "
                    "and overwrite them. Name a new run_dir, with init_from= set to this one."
                )
            if folder.is_copy():
                folder.update_summary({"id": new_id()})
                notes.append("This folder is a copy of another run, so it gets an id of its own.")
        _begin(job, folder, fresh=saved is None)
        stack.enter_context(console.recording(folder.log))
        for note in job.notes + _filled_in(job):
            log.info(note)
        for note in notes + job.warnings + _layout_notes(job):
            log.warning(note)
        try:
            yield folder, job
        except (Interrupted, KeyboardInterrupt):
            folder.update_summary({"status": "interrupted"})
            log.info(f"Interrupted. To go on: isotrain resume {shlex.quote(str(folder.path))}")
            raise
        except Exception as error:
            with contextlib.suppress(UserError, OSError):  # the disk may be why it failed
                folder.record_failure(describe(error))
                console.record_only(describe(error))
            raise


def record_data(job: Job, folder: RunFolder) -> None:
    if job.data.tokenizer is not None:
        job.data.tokenizer.save(folder.path / "tokenizer")
    folder.write_json("data.json", {"info": job.data.info, "fingerprint": job.data.fingerprint})


def _begin(job: Job, folder: RunFolder, fresh: bool) -> None:
    folder.write_config(job.config)
    if fresh or not folder.read_json("data.json"):
        record_data(job, folder)
    facts: dict[str, Any] = {
        "status": "running",
        "error": None,
        "num_processes": job.num_processes,
        "device": job.device,
        "optimizer": job.config.choices["optimizer"],
        "lr_factor": job.config.lr_factor,
        "command": _COMMAND,
        "revision": job.revision,
        "processor": hardware.processor(),
        **provenance(job.config),
    }
    summary = {k: v for k, v in folder.summary.items() if k != "extension"}
    if summary.get("status") == "finished":  # the tracker drops it when the longer run finishes
        facts["earlier_result"] = summary
    _record_diff(folder, facts.pop("diff"), summary.get("step", 0))
    run_id = job.config.logger.id or os.environ.get("WANDB_RUN_ID") or new_id()
    folder.write_json("summary.json", {"id": run_id, "step": 0} | summary | facts)


def _record_diff(folder: RunFolder, diff: bytes, step: int) -> None:
    """code.diff at the start, and code-STEP.diff for a resume that finds other edits."""
    earlier = sorted(folder.path.glob("code*.diff"), key=os.path.getmtime)
    if diff != (earlier[-1].read_bytes() if earlier else b""):
        with writing(file := folder.path / (f"code-{step}.diff" if step else "code.diff")):
            file.write_bytes(diff)


def _other_machine(job: Job, summary: dict[str, Any]) -> list[str]:
    then = [
        summary.get("device"),
        summary.get("processor"),
        summary.get("versions", {}).get("torch"),
    ]
    now = [job.device, hardware.processor(), metadata.version("torch")]
    if not job.config.exact or then == now:
        return []
    return [
        "exact=true holds for one device, processor and torch. The run was on {}, {}, {}, ".format(
            *then
        )
        + "and goes on with {}, {}, {}, so its bits may differ from an unbroken run's.".format(*now)
    ]


def _filled_in(job: Job) -> list[str]:
    values = targets.filled_in(job.config.model, "model", job.data.info)
    listed = ", ".join(f"{key}={reprlib.repr(value)}" for key, value in values.items())
    return [f"From the data: {listed}"] if values else []


def _layout_notes(job: Job) -> list[str]:
    from isotrain.sharding import strategy

    config, trainer, notes = job.config, job.config.trainer, []
    # The trainer reads `blocks` too, for activation checkpointing and compilation.
    read = ("strategy", "blocks", *strategy(config.sharding.strategy).OPTIONS)
    usual = vars(type(config.sharding)(config.sharding.strategy))
    changed = [key for key, value in vars(config.sharding).items() if value != usual[key]]
    # Outside zero, sharding.offload=false says no more than null.
    if unused := [k for k in changed if k not in read and (vars(config.sharding)[k] or usual[k])]:
        names = ", ".join(f"sharding.{key}" for key in unused)
        notes.append(f"{names}: unused under sharding={config.sharding.strategy}.")
    if idle := interpolations.unused(config.user_keys, config.interpolations):
        notes.append(f"{', '.join(idle)}: recorded only, as no value refers to it with ${{...}}.")
    if trainer.batch_size_per_process:
        notes.append(
            "trainer.batch_size_per_process ties the experiment to the layout it began on: a "
            f"global batch of {trainer.batch_size}, rates x {config.lr_factor:.4g}, kept on resume."
        )
    micro_batches = math.ceil(trainer.batch_size / trainer.micro_batch_size)
    slots = math.ceil(micro_batches / job.num_processes) * job.num_processes
    if micro_batches <= slots / 2:
        notes.append(
            f"Ranks are mostly idle: {micro_batches} micro-batch(es) per update for "
            f"{job.num_processes} processes. Lower trainer.micro_batch_size or num_processes."
        )
    return notes


def _join_launcher(config: Config, overrides: Sequence[str]) -> dict[str, Any]:
    """This process is one of a launcher's ranks. Rank 0 also does the parent's work."""
    from isotrain.launch.failures import explain_failure
    from isotrain.launch.ranks import Ranks
    from isotrain.launch.signals import catching_signals
    from isotrain.trainer import train

    device, size = hardware.choose_hardware(config)
    hardware.check_launcher_settings(config, size)
    ranks = Ranks(device, config.timeout)
    if ranks.rank:
        debugger.ignore_breakpoints()
    if "SLURM_PROCID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        _check_same_command(ranks.gather(list(overrides)))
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
                    signal_number = job.on_rank(train, ranks)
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


def _check_hosts(job: Job, ranks: "Ranks") -> None:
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
