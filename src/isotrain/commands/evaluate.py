"""`isotrain eval`: measure stored weights on the validation or the test split, and keep that."""

import argparse
import functools
import hashlib
import json
import math
import os
from dataclasses import replace
from typing import Any

from torch.utils.data import Subset

from isotrain import build
from isotrain.commands import command_parser
from isotrain.commands.claim import data_changes
from isotrain.commands.several import runs_in
from isotrain.commands.stored import add_checkpoint, job_for, open_folder, sets_of, trained_passes
from isotrain.config import Config, flatten
from isotrain.data.base import map_sets
from isotrain.data.splits import loaded
from isotrain.errors import UserError
from isotrain.launch import console
from isotrain.launch.console import log
from isotrain.launch.ranks import Ranks
from isotrain.runs.folder import RunFolder
from isotrain.runs.job import Job
from isotrain.runs.resume import is_experiment
from isotrain.tracking.media import file_name, with_class_names, write_media
from isotrain.training.evaluation import Evaluation, evaluate


def main(arguments: list[str]) -> None:
    """Prints one JSON row for each run, like those of metrics.jsonl."""
    parser = command_parser("eval", takes_run=True)
    parser.description = f"{parser.description}. Give one run or several, or a sweep's folder."
    parser.add_argument("--split", choices=["val", "test"], default="val")
    add_checkpoint(parser)
    args = parser.parse_intermixed_args(arguments)
    console.setup(speaks=True)
    named = [args.run_dir, *filter(_names_a_folder, args.overrides)]
    args.overrides = [word for word in args.overrides if word not in named]
    asked = [RunFolder(name).path for name in named]
    for folder in (folders := runs_in(named)):
        if folder.path in asked or folder.summary["status"] == "finished":
            which = {} if [run.path for run in folders] == asked[:1] else {"run": str(folder.path)}
            print(json.dumps(which | evaluate_run(folder, args)), flush=True)
        else:
            log.info(f"{folder.path} has not finished, and is left out.")


def _names_a_folder(word: str) -> bool:
    is_override = "=" in word or (word.startswith("~") and "/" not in word)
    return os.path.isdir(os.path.expanduser(word)) or not is_override


def evaluate_run(folder: RunFolder, args: argparse.Namespace) -> dict[str, Any]:
    config, weights = open_folder(folder, args)
    changes = _changes(config, folder.config())
    job = job_for(config, weights, args.split)
    if args.split == "test":
        job.config.trainer.eval_samples = None
        for part in sets_of(job, "test").values():  # reads it once, before the ranks start
            if not (kept := len(_labelled(part))):
                raise UserError("No test sample has a label. `isotrain predict` needs none.")
            if kept < len(part):
                log.info(f"Only the {kept:,} samples with a label are evaluated.")
    elif data_changes(job, folder):
        try:
            job.data.origin.check_unseen(folder.read_json("data.json"))
        except UserError:
            raise UserError(
                "This split would validate on samples that the run trained on. Keep its "
                "data.val_fraction and fold, or give unseen data in data.val_path."
            ) from None
        log.warning("This is not the data that the run was trained and evaluated on.")
        changes = changes or {"data.content": str(job.data.fingerprint)[:8]}
    found = job.launch(functools.partial(_evaluate, step=weights.step, split=args.split))
    metrics = {name: x if math.isfinite(x) else None for name, x in found.metrics.items()}
    record = {"split": args.split, "step": weights.step, "changes": changes, "metrics": metrics}
    try:
        _keep(folder, record, found.media)
    except UserError as error:  # such as a colleague's folder
        log.warning(f"The results are printed only. {error}")
    return {"step": weights.step} | metrics


def _changes(config: Config, stored: Config) -> dict[str, Any]:
    """The overrides that can change what is measured."""
    now, then = flatten(config.stored()), flatten(stored.stored())
    return {
        key: value
        for key, value in now.items()
        if value != then.get(key)
        and (is_experiment(key, config) or key.startswith(("data.", "trainer.eval_samples")))
    }


def _keep(folder: RunFolder, record: dict[str, Any], media: dict[str, Any]) -> None:
    """Other weights, data or settings get a folder of their own, so no result is replaced."""
    name = f"evaluations/{record['split']}-step-{record['step']:08d}"
    if record["changes"]:
        name += "-" + hashlib.sha256(json.dumps(record["changes"]).encode()).hexdigest()[:8]
    classes = folder.read_json("data.json")["info"].get("classes")
    for title, item in media.items():
        write_media(folder.path / name / file_name(title), with_class_names(item, classes))
    folder.write_json(f"{name}/metrics.json", record)
    log.info(f"The results are kept in {folder.path / name}")


def _labelled(samples: Any) -> Any:
    if not (unlabelled := set(getattr(loaded(samples), "unlabelled", ()))):
        return samples
    return Subset(samples, [index for index in range(len(samples)) if index not in unlabelled])


def _evaluate(job: Job, ranks: Ranks, step: int, split: str) -> Evaluation:
    passes, data = trained_passes(job, ranks, step), job.data
    samples = map_sets(_labelled, getattr(data, split))
    sets = build.validation_sets(job.config, replace(data, val=samples), ranks)
    if not (found := evaluate(passes, job.config, step, sets, split=split)).metrics:
        raise UserError("This run has no validation data. Give it some with data.val_path=...")
    return found
