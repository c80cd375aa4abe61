"""Take a run's folder: check that it holds this experiment, and record how it begins and ends."""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from isotrain.commands.mirror import Mirror
from isotrain.commands.resolve import resolve
from isotrain.config import Config, secrets
from isotrain.config.interpolations import relocate
from isotrain.config.request import deriving
from isotrain.errors import Interrupted, UserError, describe
from isotrain.launch import console, hardware
from isotrain.launch.console import log
from isotrain.runs import code, migrate, notes, resume
from isotrain.runs.folder import RunFolder
from isotrain.runs.job import Job
from isotrain.runs.naming import new_id
from isotrain.runs.provenance import own_modules, provenance

_COMMAND = list(sys.argv)  # as typed, before paths are quoted for Hydra


@contextlib.contextmanager
def claim(config: Config, overrides: Sequence[str]) -> Iterator[tuple[RunFolder, Job | None]]:
    """Hold the run's folder, and record how the run ends. There is no job if it is finished."""
    folder = RunFolder(config.run_dir) if config.run_dir else RunFolder.fresh()
    folder.check_writable()
    config, warnings = relocate(config, folder.path), []
    with contextlib.ExitStack() as stack:
        with folder.starting(stack):  # before the data is built, which may write there
            mirror = stack.enter_context(Mirror(config, folder))
            saved = folder.config_to_keep()
            job = resolve(config, saved, check_memory=True)
            own_modules(job.config)  # before they can be edited, since workers may fork later
        if saved:
            warnings = check_same_experiment(job, saved, overrides)
            result = folder.result(job.config.trainer.max_steps)
            if result or folder.is_paused(config):
                paused = f"{folder.path} is paused. trainer.pause_at=null continues it."
                log.info(resume.finished_note(folder.path, result) if result else paused)
                mirror.follow()
                yield folder, None
                return
            warnings += _go_on(job, saved, mirror.fetched)
        _begin(job, saved)
        mirror.follow()
        stack.enter_context(console.recording(folder.log))
        for note in job.notes + notes.filled_in(job):
            log.info(note)
        for warning in warnings + notes.about_layout(job):
            log.warning(warning)
        try:
            yield folder, job
        except (Interrupted, KeyboardInterrupt):
            folder.update_summary({"status": "interrupted"})
            log.info(f"Interrupted. To go on: isotrain resume {shlex.quote(str(folder.path))}")
            raise
        except Exception as error:
            with contextlib.suppress(UserError, OSError):  # the disk may be why it failed
                folder.record_failure(text := _without_secrets(describe(error), config))
                console.record_only(text)
            raise


def check_same_experiment(job: Job, saved: Config, overrides: Sequence[str]) -> list[str]:
    """Refuse to go on with another. Returns warnings about the changes that are allowed."""
    folder = job.folder
    others = data_changes(job, folder) + code.untestable_changes(folder, job.config)
    if folder.is_from_earlier_revision and resume.is_experiment("checkpoint.mode", saved):
        others += migrate.steered_wrongly(saved, folder.path)
    return resume.check_resume(job.config, saved, overrides, folder.summary, others)


def data_changes(job: Job, run: RunFolder) -> list[str]:
    stored = run.read_json("data.json")
    if files := job.data.origin.changed_files(stored):
        return [f"data: the content differs in {', '.join(files[:3])}" + ", ..." * (len(files) > 3)]
    if stored.get("fingerprint", job.data.fingerprint) == job.data.fingerprint:
        return []
    misread = ", or an earlier release misread it (see CHANGELOG.md)" * run.is_from_earlier_revision
    return [f"data: the content differs from what the run began with{misread}"]


def record_data(job: Job) -> None:
    config, data, own = job.config, job.data, job.folder.path / "tokenizer"
    if data.tokenizer is not None:
        data.tokenizer.save(own)
        if "data.tokenizer" in config.asked:  # another run's alphabet, and that run may go
            with deriving(config):
                config.data["tokenizer"] = str(own)
    facts = {"info": data.info, "fingerprint": data.fingerprint, **data.origin.stored()}
    job.folder.write_json("data.json", facts)


def _go_on(job: Job, saved: Config, from_mirror: bool) -> list[str]:
    from isotrain.checkpoint import find_checkpoint

    folder = job.folder
    job.checkpoint = find_checkpoint(folder.path)
    job.moved = [key for key in resume.changed_keys(job.config, saved) if key.startswith("model.")]
    if job.checkpoint is None and (folder.path / "model.safetensors").exists():
        raise UserError(
            f"{folder.path} has weights but no checkpoint, so going on would start again "
            "and overwrite them. Name a new run_dir, with init_from= set to this one."
        )
    if folder.is_copy() and not from_mirror:
        folder.update_summary({"id": new_id()})
        job.notes.append("This folder is a copy of another run, so it gets an id of its own.")
    return notes.about_other_machine(job, folder.summary) if job.checkpoint else []


def _begin(job: Job, saved: Config | None) -> None:
    from isotrain.runs import initial

    config, folder, is_new = job.config, job.folder, saved is None
    summary = {key: value for key, value in folder.summary.items() if key != "extension"}
    facts: dict[str, Any] = {
        "status": "running",
        "error": None,
        "num_processes": job.num_processes,
        "device": job.device,
        "optimizer": config.choices["optimizer"],
        "lr_factor": config.lr_factor,
        "command": shlex.join(_without_secrets(word, config) for word in _COMMAND),
        "revision": migrate.REVISION if is_new else summary.get("revision", 1),
        "processor": hardware.processor(),
        **provenance(config),
    }
    if config.init_from and not job.checkpoint:
        began_with = None if is_new else summary.get("init_from")
        facts["init_from"] = initial.identify(config, job.init_from, began_with)
        job.init_from = Path(facts["init_from"]["path"])
    if saved and config.trainer.max_steps > saved.trainer.max_steps:
        facts["grew_at"] = summary.get("step", 0)  # the updates before had another schedule
    if summary.get("status") == "finished":  # the tracker drops it when the longer run finishes
        facts["earlier_result"] = summary
    run_id = config.logger.id or os.environ.get("WANDB_RUN_ID") or new_id()
    folder.write_config(config)  # first, since it is what makes the folder a run
    folder.write_json("summary.json", {"id": run_id, "step": 0} | summary | facts)
    if is_new or not folder.read_json("data.json"):
        record_data(job)
        folder.write_config(config)


def _without_secrets(text: str, config: Config) -> str:
    return secrets.masked_text(text, secrets.variables(config.plain()))
