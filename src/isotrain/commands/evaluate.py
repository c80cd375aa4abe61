"""`isotrain eval`: measure stored weights on the validation or the test split."""

import functools
import json
import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from isotrain.commands import command_parser
from isotrain.commands.stored import job_for, open_run, sets_of, trained_passes
from isotrain.errors import UserError
from isotrain.launch.console import log
from isotrain.runs.job import Job

if TYPE_CHECKING:
    from isotrain.launch.ranks import Ranks


def main(arguments: list[str]) -> None:
    """Prints the metrics as one JSON row, like those of metrics.jsonl."""
    parser = command_parser("eval", takes_run=True)
    parser.add_argument("--split", choices=["val", "test"], default="val")
    args, config, weights = open_run(parser, arguments)
    job = job_for(config, weights)
    if args.split == "test":
        job.config.trainer.eval_samples = None
        for part in sets_of(job, "test").values():  # reads it once, before the ranks start
            if not (kept := len(_labelled(part))):
                raise UserError("No test sample has a label. `isotrain predict` needs none.")
            if kept < len(part):
                log.warning(f"Only the {kept:,} samples with a label are evaluated.")
    elif job.folder.read_json("data.json")["fingerprint"] != job.data.fingerprint:
        log.warning("This is not the data that the run was trained and evaluated on.")
    print(json.dumps(job.launch(functools.partial(_evaluate, step=weights.step, split=args.split))))


def _labelled(samples: Any) -> Any:
    from torch.utils.data import Subset

    from isotrain.data.splits import loaded

    if not (unlabelled := set(getattr(loaded(samples), "unlabelled", ()))):
        return samples
    return Subset(samples, [index for index in range(len(samples)) if index not in unlabelled])


def _evaluate(job: Job, ranks: "Ranks", step: int, split: str) -> dict[str, Any]:
    from isotrain import build
    from isotrain.data.base import map_sets
    from isotrain.training import evaluation

    passes, data = trained_passes(job, ranks, step), job.data
    samples = map_sets(_labelled, getattr(data, split))
    sets = build.validation_sets(job.config, replace(data, val=samples), ranks)
    if not (metrics := evaluation.evaluate(passes, job.config, step, sets, split=split).metrics):
        raise UserError("This run has no validation data. Give it some with data.val_path=...")
    return {"step": step} | {name: x if math.isfinite(x) else None for name, x in metrics.items()}
