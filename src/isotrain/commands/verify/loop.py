"""A loop of the user's own has no plain twin, so its layouts are compared with one process.

Each runs it for a few updates, and stops and resumes before the last.
"""

import dataclasses
import gc
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from isotrain import checkpoint, trainer
from isotrain.commands.verify.compare import EQUAL, Differences, Tolerances, tolerances
from isotrain.config.schema import CheckpointConfig, LoggerConfig
from isotrain.launch import console
from isotrain.launch.ranks import Ranks
from isotrain.runs.job import Job
from isotrain.tracking.metrics import read_rows


def run_loop(job: Job, ranks: Ranks, folder: Path, last: int, resumes: bool) -> None:
    console.setup(speaks=False)
    kept = job.config.checkpoint
    quiet: dict = {"sample_tokens": 0, "profile": False, "eval_every_epochs": None}
    job.config = dataclasses.replace(
        job.config,
        run_dir=str(folder),
        logger=LoggerConfig(),
        checkpoint=CheckpointConfig(last - 1, 2, kept.grace_period, None, kept.monitor, kept.mode),
        trainer=dataclasses.replace(
            job.config.trainer, log_every=1, eval_every=last, eval_samples=64, **quiet
        ),
    )
    if ranks.rank == 0:
        folder.mkdir()
        job.folder.update_summary({"id": "verify"})
    for pause in (last - 1, last) if resumes else (last,):
        job.config.trainer.pause_at = pause
        trainer.run(job, ranks)
        job.checkpoint = ranks.gather(checkpoint.find_checkpoint(folder))[0]
        ranks.accelerator.free_memory()
        gc.collect()


def compare_runs(job: Job, folder: Path, reference: Path) -> Differences:
    usual = tolerances(job.config)
    # Here rounding does build up, from one update to the next.
    limits = EQUAL if job.config.exact else Tolerances(*(min(10 * x, 0.3) for x in usual))
    (rows, weights, _), (expected, wanted, before) = map(_results, (folder, reference))
    differences, last = Differences(), max(expected)
    for step, row in expected.items():
        found, again = rows.get(step, {}), Differences()
        loss, norm = (found.get(name, math.nan) for name in ("train/loss", "grad_norm"))
        numbers = {"loss": row["train/loss"], "grad_norm": row["grad_norm"]}
        gaps = _weight_gap(weights, wanted, before, job.config.exact) if step == last else {}
        (again if step == last else differences).add(step, numbers, loss, norm, gaps, limits)
    differences.weights = again.weights
    differences.add_resumed(again)
    validation = {name: x for name, x in rows.get(last, {}).items() if name.startswith("val/")}
    differences.add_validation(expected[last], validation, limits._replace(loss=limits.grad_norm))
    return differences


def _results(folder: Path) -> tuple[dict[int, dict[str, Any]], dict, dict]:
    """The rows by update, and the weights after the last update and before it."""
    rows: dict[int, dict[str, Any]] = {}
    for row in read_rows(folder / "metrics.jsonl"):
        numbers = {name: math.nan if x is None else x for name, x in row.items()}
        rows.setdefault(row["step"], {}).update(numbers)
    weights = []
    saved = checkpoint.folder.saved_checkpoints(folder)
    for step in (max(saved), min(saved)):
        if not (file := folder / f"{step}.safetensors").exists():
            checkpoint.export(saved[step], file, prefer_average=False)
        weights.append(load_file(file))
    return rows, weights[0], weights[1]


def _weight_gap(found: dict, wanted: dict, before: dict, exact: bool) -> dict[str, float]:
    """The median over all that moved: Adam makes full steps of gradients that are only rounding."""
    moved = [name for name in wanted if not torch.equal(wanted[name], before[name])] or [*wanted]

    def distances(other: dict) -> torch.Tensor:
        return torch.cat(
            [(other[name] * 1.0 - wanted[name] * 1.0).abs().flatten() for name in moved]
        )

    gaps, typical = distances(found), float(distances(before).square().mean().sqrt())
    worst = max(moved, key=lambda name: float((found[name] * 1.0 - wanted[name] * 1.0).norm()))
    return {worst: float(gaps.max() if exact else gaps.median()) / (typical or 1)}
