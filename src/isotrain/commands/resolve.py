"""From a config to the job that this machine will run."""

import copy

from isotrain.config import Config
from isotrain.config.request import deriving
from isotrain.launch import hardware
from isotrain.launch.processes import import_quickly
from isotrain.runs.job import Job, prepare


def resolve(config: Config, saved: Config | None = None, check_memory: bool = False) -> Job:
    """Check a config against the machine, the constructors and the data; fill in what is open."""
    import_quickly("isotrain.build")
    from isotrain.tracking.loggers import check_loggers

    check_loggers(config)
    job = prepare(Job(copy.deepcopy(config), *hardware.choose_hardware(config)), saved, fetch=True)
    auto = config.sharding.strategy == "auto" or "candidates" in job.config.optimizer
    if auto or (check_memory and config.memory_limit):
        from isotrain.commands.planning.choose import resolve_auto

        with deriving(job.config):
            resolve_auto(job)
    return job
