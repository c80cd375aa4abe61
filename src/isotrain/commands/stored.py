"""Open a stored run for a command: its config, its weights, its data and its model."""

import argparse
import contextlib
from typing import Any

import torch

from isotrain import build, checkpoint
from isotrain.commands.claim import data_changes
from isotrain.commands.new_data import NewDataJob, reads_test_alone
from isotrain.commands.resolve import resolve
from isotrain.config import Config, notebook
from isotrain.config.saved import apply_overrides
from isotrain.data.base import named_sets
from isotrain.data.node import sources_of, uses_own_alphabet
from isotrain.errors import UserError, suggest
from isotrain.launch import console
from isotrain.launch.hardware import choose_hardware
from isotrain.launch.ranks import Ranks
from isotrain.runs import code
from isotrain.runs.folder import RunFolder
from isotrain.runs.job import Job
from isotrain.runs.weights import Weights, check_same_info, select_weights
from isotrain.training.contract import hook
from isotrain.training.passes import Passes
from isotrain.training.seeds import reseed
from isotrain.training.trials import fixed_batch_losses


def open_run(parser: argparse.ArgumentParser, arguments: list[str]) -> tuple[Any, Config, Weights]:
    add_checkpoint(parser)
    args = parser.parse_intermixed_args(arguments)
    console.setup(speaks=True)
    return args, *open_folder(RunFolder(args.run_dir), args)


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--checkpoint", help="last, best or a step (default: the final weights)")


def open_folder(folder: RunFolder, args: argparse.Namespace) -> tuple[Config, Weights]:
    """Keep the `Weights` while they are read: they hold the checkpoint against a live run."""
    config = apply_overrides(folder.config(), args.overrides, args.config_dir)

    which = args.checkpoint
    return config, select_weights(folder, int(which) if which and which.isdecimal() else which)


def job_for(config: Config, weights: Weights, split: str | None) -> Job:
    """A job that holds these weights, on data that they fit."""
    folder = RunFolder(str(config.run_dir))
    if uses_own_alphabet(config.data) and (folder.path / "tokenizer").exists():
        config.data["tokenizer"] = str(folder.path / "tokenizer")  # other text has other ids
    config.trainer.drop_last = False  # other data may be smaller than a batch
    has_layout = "auto" not in (config.sharding.strategy, config.trainer.micro_batch_size)
    if split in (None, "test") and has_layout and reads_test_alone(config.data):
        torch.set_num_threads(1)  # a parent that never starts torch's threads can fork
        return NewDataJob(config, *choose_hardware(config), checkpoint=weights.source)
    if config.data.get("test_path") != folder.config().data.get("test_path"):
        for node in (config.data, *sources_of(config.data).values()):
            node["keep_overlap"] = True  # new test data takes nothing from a finished training
    job = resolve(config, saved=config)
    job.checkpoint = weights.source
    check_same_info(folder.read_json("data.json")["info"], job.data.info)
    return job


def sets_of(job: Job, split: str) -> dict[str, Any]:
    """The sets that `--split` names: train, val or test, or one such as val/NAME."""
    roles = {role: named_sets(getattr(job.data, role)) for role in ("train", "val", "test")}
    choices = {
        f"{role}/{name}": {name: part}
        for role, sets in roles.items()
        for name, part in sets.items()
        if name
    } | {role: sets for role, sets in roles.items() if sets}
    if found := choices.get(split) or choices.get(f"val/{split}"):
        return found
    if split in roles:
        what = "validation" if split == "val" else split
        raise UserError(f"This run has no {what} data. Give it some with data.{split}_path=...")
    raise UserError(f"There is no split '{split}'. {suggest(split, choices)}")


def trained_passes(job: Job, ranks: Ranks, step: int) -> Passes:
    """On every rank: the model with the weights of `job.checkpoint`."""
    assert job.checkpoint is not None
    injected = job.injected_kwargs | job.folder.read_json("data.json")["info"]
    sharded = build.sharded(job.config, injected, ranks)
    # Before the weights are loaded, since they already hold what this hook wrote to them.
    if step and (on_update := hook(sharded.model, "on_update")):
        reseed("on_update", job.config.seed, step, device=ranks.device)
        with sharded.in_hook():
            on_update(step)
    sharded.keep_edits()
    checkpoint.load_weights(job.checkpoint, sharded.state(), group=ranks.group)
    sharded.refresh()
    passes = Passes(sharded, ranks, job.config.precision, bool(job.config.trainer.phases))
    data = _data_to_try_edits_on(job)
    code.check(job, ranks, data and (lambda: fixed_batch_losses(passes, data)), only_eval=True)
    return passes


def _data_to_try_edits_on(job: Job) -> Any:
    """The run's training data, if its code has changed and nothing else that decides the losses."""
    if code.edits(job.folder) or notebook.targets_in(job.config):
        with contextlib.suppress(UserError, OSError):  # it need not be at hand
            stored = job.folder.config()
            then, now = stored.stored(), job.config.stored()
            # The job's own config has the credentials that the stored one lacks.
            config = job.config if now["data"] == then["data"] else stored
            is_built = config is job.config and not isinstance(job, NewDataJob)
            own = job if is_built else Job(config, job.device, job.num_processes)
            same = all(now[key] == then[key] for key in ("model", "precision"))
            if same and not data_changes(own, job.folder):
                return own.data
    return None
