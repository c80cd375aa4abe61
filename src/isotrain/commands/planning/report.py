"""What `isotrain plan` finds, as JSON values and as text."""

import copy
import dataclasses
import math
from typing import Any

import torch
from rich.console import Console
from rich.table import Column, Table

from isotrain.commands.planning.choose import Chooser, DoesNotFit
from isotrain.commands.planning.estimate import COLUMNS, NAMES
from isotrain.config import Config
from isotrain.launch import hardware
from isotrain.runs.job import Job, prepare
from isotrain.runs.length import epochs_after
from isotrain.zero import format_size

MOST_CPU_RANKS = 8  # more ranks than this, and than there are cores, are meant for GPUs


def planned_job(config: Config) -> Job:
    """The job that `train` would start, without asking whether this machine has its hardware."""
    count, gpus = config.num_processes, torch.cuda.device_count()
    cluster = count != "auto" and count > max(MOST_CPU_RANKS, hardware.cores())
    on_gpus = config.device == "auto" and (gpus or (cluster and config.memory_limit))
    if config.device == "cuda" or on_gpus:
        place = "cuda", (gpus or 1) if count == "auto" else count
    else:
        place = hardware.choose_hardware(config)
    return prepare(Job(copy.deepcopy(config), *place))


def plan(config: Config) -> dict[str, Any]:
    job = planned_job(config)
    chooser, trainer = Chooser(job), job.config.trainer
    try:
        estimator, best = chooser.choose(any_layout=True)
        recommended = [f"num_processes={job.num_processes}", *best.overrides()]
        if config.sharding.group_size and best.name != "ddp":
            recommended.append(f"sharding.group_size={config.sharding.group_size}")
        if "candidates" in job.config.optimizer:
            recommended.insert(0, f"optimizer={estimator.config.choices['optimizer']}")
        advice = f"Recommended ({chooser.explain(estimator, best)}):\n  {' '.join(recommended)}"
    except DoesNotFit as error:
        estimator, recommended, advice = next(chooser.estimators()), None, str(error)

    layouts, asked = {}, chooser.configured()
    for name in NAMES:
        layout = asked._replace(name=name, offload=bool(config.sharding.offload) and "zero" in name)
        estimate, refused = estimator.estimate(layout), estimator.refusal(name)
        layouts[name] = dataclasses.asdict(estimate) | {
            "exchanged": estimator.exchanged(layout),
            "fits": not refused and chooser.fits(estimate),
            "refused": refused,
            "chunks": str(estimator.plan(layout.stage)) if layout.stage else None,
        }
    micro_batches = math.ceil(trainer.batch_size / asked.micro_batch_size)
    if chooser.empty.survey[1] == "batch statistics" and micro_batches == 1 and not config.exact:
        micro_batches = min(job.num_processes, trainer.batch_size)  # the ranks share the one
    return {
        "parameters": sum(p.numel() for p in estimator.params.values()),
        "trainable": sum(estimator.params[name].numel() for name in estimator.trained),
        "optimizer": estimator.config.choices["optimizer"],
        "precision": config.precision,
        "device": job.device,
        "num_processes": job.num_processes,
        "memory_limit": chooser.limit,
        "activation_checkpointing": asked.recompute,
        "layouts": layouts,
        "loop": config.loop,
        "untraceable": chooser.empty.failure,
        "evaluation_left_out": chooser.empty.left_out,
        "schedule": {
            "scheduler": config.choices["scheduler"],
            "updates": trainer.max_steps,
            "warmup": job.config.scheduler.get("warmup_steps", 0),
            "epochs": epochs_after(trainer, job.data, trainer.max_steps),
            "batch_size": trainer.batch_size,
            "micro_batch_size": asked.micro_batch_size,
            "accumulation": estimator.passes(asked),
            "idle_ranks": max(job.num_processes - micro_batches, 0),
        },
        "recommended": recommended,
        "advice": advice,
    }


def show(facts: dict[str, Any]) -> None:
    layouts, schedule = facts["layouts"], facts["schedule"]
    print(
        "{parameters:,} parameters ({trainable:,} trained), optimizer={optimizer}, "
        "precision={precision}, on {num_processes:,} {device} rank(s).".format(**facts)
    )
    print(
        f"Memory per rank, with micro-batches of {schedule['micro_batch_size']}"
        f"{' and activation checkpointing' * facts['activation_checkpointing']}, "
        f"against a limit of {format_size(facts['memory_limit'])}:\n"
    )
    offloads = any(row["host"] for row in layouts.values())
    sizes = [*COLUMNS, "total", *["host"] * offloads, "exchanged"]
    table = Table("", *(Column(name, justify="right") for name in sizes), "fits", box=None)
    for name, row in layouts.items():
        cells = ("unknown" if row[key] is None else format_size(row[key]) for key in sizes)
        table.add_row(name, *cells, {True: "yes", False: "no", None: "unknown"}[row["fits"]])
    Console(width=120).print(table)
    print("\nRoom that activations hand over to gradients is counted once, under gradients.")
    print("Exchanged is what one rank sends in one update.\n")
    if builders := [name for name, row in layouts.items() if row["host_at_start"]]:
        size = format_size(layouts[builders[0]]["host_at_start"])
        print(f"Each rank first builds the model in {size} of host memory: {', '.join(builders)}.")
    for name, row in layouts.items():
        if line := (row["refused"] and f"{name} {row['refused']}.") or row["chunks"]:
            print(line)
    if facts["loop"] != "isotrain.trainer.train":
        print(f"This traces the built-in loop, not loop={facts['loop']}.")
    if facts["untraceable"]:
        print(f"The model cannot be traced, so activations are unknown ({facts['untraceable']}).")
    if why := facts["evaluation_left_out"]:
        print(f"These figures leave out evaluation, which could not be traced ({why}).")
    length = "of a stream" if schedule["epochs"] is None else f"({schedule['epochs']:.3g} epochs)"
    print(
        "\nSchedule: {scheduler}, {updates:,} updates {length}, of which {warmup:,} "
        "warm up.\nAn update has {batch_size:,} samples, and takes each rank {accumulation:,} "
        "micro-batch(es).".format(**schedule, length=length)
    )
    if schedule["idle_ranks"]:
        print(
            f"{schedule['idle_ranks']:,} rank(s) would be idle. Lower trainer.micro_batch_size or "
            "num_processes, or raise trainer.batch_size (which changes the experiment)."
        )
    print(f"\n{facts['advice']}")
