"""A run from start to end, as its parent sees it: resolve, claim the folder, launch, report."""

import contextlib
import copy
import functools
import importlib.util
import math
import os
import secrets
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isotrain import hardware, resume, targets
from isotrain.config import Config, check_warmup
from isotrain.errors import Interrupted, RunFailed, UserError, describe
from isotrain.run_folder import RunFolder, provenance
from isotrain.tracking import console
from isotrain.tracking.console import log

# torch takes seconds to import, so it waits until the checks that need none have passed.
if TYPE_CHECKING:
    from isotrain.data import Data
    from isotrain.ranks import Ranks

_COMMAND = shlex.join(sys.argv)  # as typed, before paths are quoted for Hydra


@dataclass
class Job:
    """All that a worker is told."""

    config: Config
    device: str
    num_processes: int
    checkpoint: Path | None = None  # where to continue from
    notes: list[str] = field(default_factory=list)  # what `auto` chose, for the log

    @property
    def folder(self) -> RunFolder:
        assert self.config.run_dir is not None
        return RunFolder(self.config.run_dir)

    @functools.cached_property
    def data(self) -> "Data":
        from isotrain import build

        return build.data(self.config)

    def __reduce__(self) -> tuple[Any, ...]:
        # A forked worker inherits the data; any other builds it again, from the cache.
        return Job, (self.config, self.device, self.num_processes, self.checkpoint)

    def launch(self, function: Callable[["Job", "Ranks"], Any], saves: bool = False) -> Any:
        """Call `function(job, ranks)` on fresh workers, and return rank 0's result."""
        from isotrain.launch import launch

        limits = self.config.timeout, self.config.checkpoint.grace_period if saves else None
        return launch(functools.partial(function, self), self.device, self.num_processes, *limits)


def resolve(config: Config, saved: Config | None = None, check_memory: bool = False) -> Job:
    """Check a config against the machine, the constructors and the data; fill in what is open."""
    targets.import_quickly("isotrain.build")
    job = complete(Job(copy.deepcopy(config), *hardware.choose_hardware(config)), saved)
    auto = config.sharding.strategy == "auto" or "candidates" in job.config.optimizer
    if auto or (check_memory and config.memory_limit):
        if not importlib.util.find_spec("isotrain.planning"):
            raise UserError("`auto` and memory_limit need isotrain/planning, which is missing.")
        importlib.import_module("isotrain.planning.choose").settle(job)
    return job


def complete(job: Job, saved: Config | None = None) -> Job:
    """The part of `resolve` that holds for any hardware, even one that is only planned for."""
    import torch

    from isotrain import build, checkpoint

    if hardware.launcher_size() is None:
        torch.set_num_threads(1)  # a parent that never starts torch's threads can fork
    config = job.config
    trainer, scheduler = config.trainer, config.scheduler
    if trainer.batch_size_per_process:
        trainer.batch_size = trainer.batch_size_per_process * job.num_processes
    if saved:
        resume.inherit(config, saved)
    hardware.check_launcher_settings(config, job.num_processes)
    build.check_spelling(config)
    if trainer.epochs:
        per_epoch = math.ceil(len(job.data.train) / trainer.batch_size)
        trainer.max_steps = math.ceil(round(trainer.epochs * per_epoch, 6))
    if scheduler.get("warmup_steps", 0) is None:
        share = scheduler.get("warmup_ratio", 0)
        scheduler["warmup_steps"] = math.ceil(round(share * trainer.max_steps, 6))
    check_warmup(config)
    targets.check(config.model, "model", offered=job.data.info)
    if config.init_from and not saved:
        checkpoint.find_weights(Path(config.init_from))
    return job


def run(config: Config, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Train, or go on training, and return the summary."""
    console.setup(speaks=os.environ.get("RANK", "0") == "0")
    if config.trainer.epochs and any(o.startswith("trainer.max_steps=") for o in overrides):
        log.warning("trainer.epochs replaces trainer.max_steps, unless you set it to null.")
    if hardware.launcher_size() is not None:
        return _join_launcher(config, overrides)
    if config.cluster.executor != "none":
        from isotrain import slurm

        return slurm.submit(config, overrides)
    with _claim(config, overrides) as (folder, job):
        if job is not None:
            from isotrain.trainer import train

            if signal_number := job.launch(functools.partial(_recorded, train), saves=True):
                raise Interrupted(signal_number)
        return folder.summary


def _recorded(function: Callable[[Job, "Ranks"], int], job: Job, ranks: "Ranks") -> int:
    with contextlib.nullcontext() if ranks.rank else console.recording(job.folder.log):
        return function(job, ranks)


@contextlib.contextmanager
def _claim(config: Config, overrides: Sequence[str]) -> Iterator[tuple[RunFolder, Job | None]]:
    """Hold the run's folder, and record how the run ends. There is no job if it is finished."""
    folder = RunFolder(config.run_dir) if config.run_dir else RunFolder.fresh()
    folder.check_writable()
    config = copy.copy(config)
    config.run_dir = str(folder.path)
    with contextlib.ExitStack() as stack:
        if existed := folder.path.exists():
            stack.enter_context(folder.locked())
        saved = None if folder.failed_at_start() else folder.saved_config()
        job, notes = resolve(config, saved, check_memory=True), []
        if not existed:  # only now, so that a mistake leaves no folder behind
            stack.enter_context(folder.locked())
            if folder.saved_config():
                raise UserError(f"Another command took {folder.path} while this one was starting.")
        if saved:
            from isotrain.checkpoint import find_checkpoint

            began_with = folder.read_json("data.json").get("fingerprint", job.data.fingerprint)
            same_data = began_with == job.data.fingerprint
            notes = resume.check_resume(job.config, saved, same_data, overrides)
            done = folder.summary.get("status") == "finished"
            if done and folder.summary["step"] >= job.config.trainer.max_steps:
                log.info(f"{folder.path} is finished. A larger trainer.max_steps continues it.")
                yield folder, None
                return
            job.checkpoint = find_checkpoint(folder.path)
            if job.checkpoint is None and (folder.path / "model.safetensors").exists():
                raise UserError(
                    f"{folder.path} has weights but no checkpoint, so going on would start again "
                    "and overwrite them. Name a new run_dir, with init_from= set to this one."
                )
        _begin(job, folder, fresh=saved is None)
        stack.enter_context(console.recording(folder.log))
        for note in job.notes:
            log.info(note)
        for note in notes + _layout_notes(job):
            log.warning(note)
        try:
            yield folder, job
        except (Interrupted, KeyboardInterrupt):
            folder.update_summary({"status": "interrupted"})
            log.info(f"Interrupted. To go on: isotrain resume {shlex.quote(str(folder.path))}")
            raise
        except Exception as error:
            with contextlib.suppress(UserError, OSError):  # the disk may be why it failed
                folder.update_summary({"status": "failed", "error": describe(error)})
                console.record_only(describe(error))
            raise


def _begin(job: Job, folder: RunFolder, fresh: bool) -> None:
    folder.write_config(job.config)
    if fresh or not folder.read_json("data.json"):
        if job.data.tokenizer is not None:
            job.data.tokenizer.save(folder.path / "tokenizer")
        folder.write_json("data.json", {"info": job.data.info, "fingerprint": job.data.fingerprint})
    facts = {
        "status": "running",
        "error": None,
        "num_processes": job.num_processes,
        "device": job.device,
        "optimizer": job.config.choices["optimizer"],
        "lr_factor": job.config.lr_factor,
        "command": _COMMAND,
        **provenance(),
    }
    folder.write_json(
        "summary.json", {"id": secrets.token_hex(6), "step": 0} | folder.summary | facts
    )


def _layout_notes(job: Job) -> list[str]:
    config, trainer, notes = job.config, job.config.trainer, []
    unused = [k for k in ("stage", "chunk_size", "offload") if getattr(config.sharding, k)]
    if unused and config.sharding.strategy != "zero":
        names = ", ".join(f"sharding.{key}" for key in unused)
        notes.append(f"{names}: unused under sharding={config.sharding.strategy}.")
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
    from isotrain.launch import catching_signals, explain_failure
    from isotrain.ranks import Ranks
    from isotrain.trainer import train

    device, size = hardware.choose_hardware(config)
    hardware.check_launcher_settings(config, size)
    ranks = Ranks(device, config.timeout)
    with contextlib.ExitStack() as stack:
        claim: Any = None
        if ranks.rank == 0:
            try:
                claim = stack.enter_context(_claim(config, overrides))
            except UserError as error:
                claim = error
        shared = ranks.gather(claim)[0]
        if isinstance(shared, UserError):
            raise shared
        folder, job = claim or shared
        if job is not None:
            try:
                with catching_signals():
                    _check_hosts(job, ranks)
                    signal_number = train(job, ranks)
            except Exception as error:
                raise RunFailed(explain_failure(error, ranks.rank)) from None
            if signal_number:
                raise Interrupted(signal_number)
        return folder.summary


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
