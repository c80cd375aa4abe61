"""The option files in conf/, as callables, so that tests cover what users select."""

import inspect
from functools import partial

from hydra.utils import get_object
from omegaconf import OmegaConf

from tests.harness import ROOT

OPTIMIZERS = ["adamw", "adam", "sgd", "adafactor", "muon", "adamw_8bit", "adam_8bit"]
SCHEDULES = ["constant", "cosine", "linear", "polynomial", "wsd"]
SCHEDULES += ["cosine_restarts", "one_cycle", "inverse_sqrt"]


def option(group, name):
    node = OmegaConf.to_container(
        OmegaConf.load(ROOT / "conf" / group / f"{name}.yaml"), resolve=True
    )
    return partial(get_object(node.pop("_target_")), **node)


def schedule(name, optimizer, total_steps, **overrides):
    factory = option("scheduler", name)
    arguments = dict(factory.keywords)
    arguments["warmup_steps"] = round(arguments.pop("warmup_ratio") * total_steps)
    if "total_steps" in inspect.signature(factory.func).parameters:
        arguments["total_steps"] = total_steps
    return factory.func(optimizer, **arguments | overrides)


def setting(optimizer):
    """What a schedule controls in the first group: the rate and the momentum."""
    group = optimizer.param_groups[0]
    return group["lr"], group["betas"][0] if "betas" in group else group.get("momentum")


def trace(scheduler, updates):
    """The setting of each update in a plain PyTorch loop."""
    settings = []
    for _ in range(updates):
        settings.append(setting(scheduler.optimizer))
        scheduler.optimizer.step()
        scheduler.step()
    return settings
