"""What a user should hear when a run starts."""

import math
import reprlib
from importlib import metadata
from typing import Any

from isotrain.config import interpolations, targets
from isotrain.launch import hardware
from isotrain.runs.job import Job


def about_other_machine(job: Job, summary: dict[str, Any]) -> list[str]:
    then = [
        summary.get("device"),
        summary.get("processor"),
        summary.get("versions", {}).get("torch"),
    ]
    now = [job.device, hardware.processor(), metadata.version("torch")]
    if not job.config.exact or then == now or None in then:
        return []
    return [
        "exact=true holds for one device, processor and torch. The run was on {}, {}, {}, ".format(
            *then
        )
        + "and goes on with {}, {}, {}, so its bits may differ from an unbroken run's.".format(*now)
    ]


def filled_in(job: Job) -> list[str]:
    values = targets.filled_in(job.config.model, "model", job.data.info)
    listed = ", ".join(f"{key}={reprlib.repr(value)}" for key, value in values.items())
    return [f"From the data: {listed}"] if values else []


def about_layout(job: Job) -> list[str]:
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
    if 1 < micro_batches <= slots / 2:
        notes.append(
            f"Ranks are mostly idle: {micro_batches} micro-batch(es) per update for "
            f"{job.num_processes} processes. Lower trainer.micro_batch_size or num_processes."
        )
    return notes
