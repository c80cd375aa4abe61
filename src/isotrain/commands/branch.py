"""`isotrain branch`: make a new run folder that holds a parent's checkpoint, then resume it."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from isotrain.commands import command_parser, slurm
from isotrain.commands.claim import data_changes, record_data
from isotrain.commands.resolve import resolve
from isotrain.commands.train import start
from isotrain.config import Config
from isotrain.config.interpolations import fresh_run_dir, relocate
from isotrain.config.overrides import parse_override, quote_paths
from isotrain.config.request import typed_keys
from isotrain.errors import UserError
from isotrain.files import writing
from isotrain.launch import console
from isotrain.launch.console import log
from isotrain.runs import code, migrate, naming, resume
from isotrain.runs.folder import RunFolder
from isotrain.tracking.metrics import MetricsFile

# What the parent's summary says of the checkpoint that the branch copies.
_INHERITED = ("device", "processor", "versions")


def main(arguments: list[str]) -> None:
    parser = command_parser("branch", takes_run=True)
    parser.add_argument("--checkpoint", default="last", help="last (default), best, a step, or 0")
    parser.add_argument(
        "--skip", type=int, default=0, metavar="UPDATES", help="batches to pass over"
    )
    args = parser.parse_intermixed_args(arguments)
    if args.skip < 0:
        raise UserError("--skip must be 0 or more.")
    console.setup(speaks=True)
    parent, overrides = RunFolder(args.run_dir), args.overrides
    named = (parse_override(quote_paths(o)) for o in overrides if o.startswith("run_dir="))
    for folder in (RunFolder(str(override.value())) for override in named if override):
        # The same command goes on from the branch's own config, whatever became of the parent.
        if _is_made_by(folder, parent, args.checkpoint, args.skip) and not _is_stuck(folder):
            _check_all_repeated(folder, overrides)
            start(resume.reopen(folder.config(), overrides, args.config_dir, anew=True), overrides)
            return
    config = branch_config(parent, overrides, args.config_dir)
    run_branch(parent, config, overrides, args.checkpoint, args.skip)


def branch_config(parent: RunFolder, overrides: Sequence[str], config_dir: str | None) -> Config:
    """The parent's request, with the overrides."""
    saved = parent.config()
    saved.logger.name = saved.logger.id = saved.checkpoint.mirror = None
    # The optimizer's state goes on, so the one that `auto` chose does.
    saved.asked = {key: asked for key, asked in saved.asked.items() if "optimizer" not in key}
    config = resume.reopen(saved, overrides, config_dir, anew=True)
    if "run_dir" not in typed_keys(overrides):
        config = relocate(config, fresh_run_dir())
        naming.name_after(config, overrides)
    if config.optimizer.get("_target_") != saved.optimizer["_target_"]:
        raise UserError(
            f"A branch keeps the state of {saved.optimizer['_target_']}. For another optimizer, "
            f"start a new run with init_from={parent.path}"
        )
    return config


def run_branch(
    parent: RunFolder, config: Config, overrides: Sequence[str], checkpoint: str, skip: int = 0
) -> dict[str, Any]:
    """Make the branch, unless it exists, and train it. Returns its summary."""
    folder = RunFolder(str(config.run_dir))
    if folder.path.resolve().is_relative_to(parent.path.resolve()):
        raise UserError(f"A branch leaves {parent.path} untouched. Name a run_dir outside it.")
    if not _is_made_by(folder, parent, checkpoint, skip):
        folder.check_writable()
        if folder.saved_config(checked=False):
            raise UserError(f"{folder.path} holds another run. Name a new run_dir.")
    if _is_stuck(folder):
        record = {"path": str(parent.path), "id": parent.summary.get("id")}
        record |= {"checkpoint": checkpoint, "skip": skip, "typed": typed_keys(overrides)}
        _create(parent, relocate(config, folder.path), record)
    return start(config, overrides)


def _is_made_by(folder: RunFolder, parent: RunFolder, checkpoint: str, skip: int) -> bool:
    made = folder.summary.get("parent", {})
    origin = {"id": parent.summary["id"]} if parent.summary else {"path": str(parent.path)}
    return (origin | {"checkpoint": checkpoint, "skip": skip}).items() <= made.items()


def _is_stuck(folder: RunFolder) -> bool:
    """Whether it is not whole yet, or failed before its first update. It is then made anew."""
    summary = folder.summary
    ended = summary.get("status"), summary.get("step")
    return ended == ("failed", summary.get("parent", {}).get("step")) or not (
        folder.saved_config(checked=False)
    )


def _check_all_repeated(folder: RunFolder, overrides: Sequence[str]) -> None:
    made = folder.summary["parent"]
    dropped = set(made.get("typed", ())) - set(typed_keys(overrides))
    if keys := [k for k in made["changed"] if dropped & {k, k.partition(".")[0]}]:
        raise resume.refusal(folder.path, [f"{key}: it began with an override" for key in keys])


def _create(parent: RunFolder, config: Config, record: dict[str, Any]) -> None:
    """config.yaml comes last, so a kill leaves nothing that passes for a run."""
    from isotrain import checkpoint
    from isotrain.runs.branching import branch_job

    folder, saved, which = RunFolder(str(config.run_dir)), parent.config(), record["checkpoint"]
    with contextlib.ExitStack() as held:
        source = (
            None if which == "0" else held.enter_context(checkpoint.holding(parent.path, which))
        )
        step = record["step"] = checkpoint.read_meta(source)["step"] if source else 0
        with folder.starting(held), writing(folder.path):
            folder.write_json("summary.json", {"parent": record, "step": step})
            (folder.path / "config.yaml").unlink(missing_ok=True)
            derive = resolve if config.cluster.executor == "none" else slurm.check
            job = branch_job(config, saved, parent, step, record["skip"], derive)
            matters = parent.summary.get("micro_batch_matters", True)
            changes = resume.differences(job.config, relocate(saved, folder.path), matters)
            if "data.tokenizer" in job.config.asked:
                changes.pop("data.tokenizer", None)
            if data_changes(job, parent):
                changes["data"] = "the data's content"
            if edited := code.edits(parent):
                changes["code"] = f"the code or environment: {', '.join(edited)}"
            _copy_state(parent, folder, source, step, with_best=not changes)
            record_data(job)
            # The checkpoint may itself be a copy, saved under the grandparent's config.
            before = parent.summary.get("parent", {})
            earlier = before["changed"] if before.get("step") == step else []
            inherited = _INHERITED if source else ["init_from"] * ("init_from" not in changes)
            summary = {key: value for key, value in parent.summary.items() if key in inherited} | {
                "id": config.logger.id or naming.new_id(),
                "step": step,
                "status": "interrupted",
                "revision": migrate.REVISION,
                "parent": record | {"changed": [*changes, *earlier]},
                "code": {},
            }
            folder.write_json("summary.json", summary)
            folder.write_config(job.config)
    log.info("\n  ".join([f"Branching from update {step} of {parent.path}", *changes.values()]))


def _copy_state(
    parent: RunFolder, folder: RunFolder, source: Path | None, step: int, with_best: bool
) -> None:
    from isotrain.checkpoint.folder import copy_for_branch

    shutil.rmtree(folder.path / "checkpoints", ignore_errors=True)
    if source:
        copy_for_branch(source, folder.path, with_best)
        if (parent.path / "metrics.jsonl").exists():
            shutil.copyfile(parent.path / "metrics.jsonl", folder.path / "metrics.jsonl")
        MetricsFile(folder.path / "metrics.jsonl", step).close()  # cuts off the later rows
