"""`isotrain branch`: make a new run folder that holds a parent's checkpoint, then resume it."""

import contextlib
import math
import shutil
from typing import Any

from isotrain.commands import command_parser, slurm
from isotrain.commands.execute import record_data
from isotrain.commands.resolve import resolve
from isotrain.commands.train import run
from isotrain.config import Config
from isotrain.config.interpolations import fresh_run_dir, relocate
from isotrain.config.saved import apply_overrides
from isotrain.errors import UserError
from isotrain.files import writing
from isotrain.launch import console
from isotrain.launch.console import log
from isotrain.runs import naming, resume
from isotrain.runs.folder import RunFolder
from isotrain.runs.job import REVISION, Job
from isotrain.tracking.metrics import MetricsFile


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
    parent = RunFolder(args.run_dir)
    config = _config(parent, args.overrides, args.config_dir)
    folder = RunFolder(str(config.run_dir))
    if folder.path.resolve().is_relative_to(parent.path.resolve()):
        raise UserError(f"A branch leaves {parent.path} untouched. Name a run_dir outside it.")

    made_from = folder.summary.get("parent", {})
    asked = {"id": parent.summary.get("id"), "checkpoint": args.checkpoint, "skip": args.skip}
    is_ours = asked.items() <= made_from.items()
    if not is_ours:
        folder.check_writable()
        if folder.saved_config():
            raise UserError(f"{folder.path} holds another run. Name a new run_dir.")
    # The same command goes on with the branch, or corrects one that never made an update.
    ended = folder.summary.get("status"), folder.summary.get("step")
    stuck = ended == ("failed", made_from.get("step"))
    if stuck or not folder.saved_config():
        _create(parent, folder, config, asked)
    saved = folder.config()
    config.trainer.skip_batches = saved.trainer.skip_batches
    config.trainer.skip_samples = saved.trainer.skip_samples
    if saved.data.get("tokenizer") == str(folder.path / "tokenizer"):
        config.data["tokenizer"] = saved.data["tokenizer"]
    run(config, args.overrides)


def _config(parent: RunFolder, overrides: list[str], config_dir: str | None) -> Config:
    saved = parent.config()
    saved.logger.name = saved.logger.id = saved.trainer.pause_at = None
    resume.reopen_layout(saved, overrides)
    config = apply_overrides(saved, overrides, config_dir)
    if not any(override.startswith("run_dir=") for override in overrides):
        config = relocate(config, fresh_run_dir())
        naming.name_after(config, overrides)
    if config.optimizer.get("_target_") != saved.optimizer["_target_"]:
        raise UserError(
            f"A branch keeps the state of {saved.optimizer['_target_']}. For another optimizer, "
            f"start a new run with init_from={parent.path}"
        )
    return config


def _create(parent: RunFolder, folder: RunFolder, config: Config, asked: dict[str, Any]) -> None:
    """config.yaml comes last, so a kill leaves nothing that passes for a run."""
    from isotrain import checkpoint
    from isotrain.checkpoint.folder import FROZEN, checkpoint_path, frozen_of
    from isotrain.runs.weights import check_same_info

    saved, which = parent.config(), asked["checkpoint"]
    source = None if which == "0" else checkpoint.select_checkpoint(parent.path, which)
    step = checkpoint.read_meta(source)["step"] if source else 0
    record = {"path": str(parent.path), "step": step, **asked}
    with contextlib.ExitStack() as held, folder.starting(held), writing(folder.path):
        folder.write_json("summary.json", {"parent": record, "step": step})
        (folder.path / "config.yaml").unlink(missing_ok=True)
        config = _with_parents_alphabet(config, saved, parent, folder)
        job = (resolve if config.cluster.executor == "none" else slurm.check)(config, saved)
        if job.config.trainer.max_steps <= step:
            raise UserError(
                f"The branch would end at update {job.config.trainer.max_steps}, and begins after "
                f"{step}. Raise trainer.max_steps, which counts the parent's updates too."
            )
        trained_on = parent.read_json("data.json")
        check_same_info(trained_on["info"], job.data.info)
        place = _place_in_data(job, saved, step)
        job.config.trainer.skip_samples = _places_in_sources(job, saved, step, place)
        job.config.trainer.skip_batches = place + asked["skip"] - step
        changes = resume.differences(job.config, saved)
        if trained_on["fingerprint"] != job.data.fingerprint:
            changes["data"] = "the data's content"

        shutil.rmtree(folder.path / "checkpoints", ignore_errors=True)
        if source:
            shutil.copytree(
                source, checkpoint_path(folder.path, step), copy_function=shutil.copyfile
            )
            for file in frozen_of(source):
                (folder.path / "checkpoints" / FROZEN).mkdir(exist_ok=True)
                shutil.copyfile(file, folder.path / "checkpoints" / FROZEN / file.name)
            if (parent.path / "metrics.jsonl").exists():
                shutil.copyfile(parent.path / "metrics.jsonl", folder.path / "metrics.jsonl")
            MetricsFile(folder.path / "metrics.jsonl", step).close()  # cuts off the later rows
        record_data(job, folder)
        summary = {"id": config.logger.id or naming.new_id(), "step": step, "status": "interrupted"}
        summary["revision"] = parent.summary.get("revision", 1) if source else REVISION
        # The checkpoint may itself be a copy, saved under the grandparent's config.
        before = parent.summary.get("parent", {})
        record["changed"] = [*changes, *(before["changed"] if before.get("step") == step else [])]
        folder.write_json("summary.json", summary | {"parent": record})
        folder.write_config(job.config)
    log.info("\n  ".join([f"Branching from update {step} of {parent.path}", *changes.values()]))


def _with_parents_alphabet(
    config: Config, saved: Config, parent: RunFolder, folder: RunFolder
) -> Config:
    """Other text would give its characters other ids."""
    from isotrain.data.node import uses_own_alphabet

    config = relocate(config, folder.path)
    if uses_own_alphabet(config.data) and config.data != saved.data:
        shutil.copytree(parent.path / "tokenizer", folder.path / "tokenizer", dirs_exist_ok=True)
        config.data["tokenizer"] = str(folder.path / "tokenizer")
    return config


def _place_in_data(job: Job, saved: Config, step: int) -> int:
    """The number of the branch's first batch. At another batch size, no sample comes twice."""
    from isotrain.runs.length import is_endless, updates_per_epoch

    new, old = job.config.trainer, saved.trainer
    if is_endless(job.data):
        return math.ceil((step + new.skip_batches) * old.batch_size / new.batch_size)
    epoch, place = divmod(step + new.skip_batches, updates_per_epoch(old, job.data) or 1)
    return epoch * updates_per_epoch(new, job.data) + math.ceil(
        place * old.batch_size / new.batch_size
    )


def _places_in_sources(job: Job, saved: Config, step: int, place: int) -> dict[str, int]:
    """Under other weights, each source of a mixture goes on where it was."""
    from isotrain.training.order import Mixture, turns_taken, whole_shares

    if not isinstance(job.data.train, Mixture):
        return {}
    new, old = job.config.trainer, saved.trainer
    due = turns_taken(whole_shares(job.data.train.weights_by_name), place * new.batch_size)
    weights = {name: node["weight"] for name, node in saved.data.get("sources", {}).items()}
    position = (step + old.skip_batches) * old.batch_size
    used = turns_taken(whole_shares(weights), position) if weights else {}
    ahead = {n: used.get(n, 0) + old.skip_samples.get(n, 0) - count for n, count in due.items()}
    return {name: count for name, count in ahead.items() if count}
