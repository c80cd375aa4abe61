"""What may change when a run goes on, and what may not."""

import itertools
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from isotrain.config import Config, flatten, targets
from isotrain.config.interpolations import dependants, only_locates_files
from isotrain.config.schema import BUILT_IN, LENGTH_KEYS, LENGTHS, NOT_THE_EXPERIMENT, STEERING
from isotrain.errors import UserError


def _micro_batch_size(config: Config) -> int:
    return min(config.trainer.micro_batch_size, config.trainer.batch_size)


_FIXED_IF_EXACT: dict[str, Callable[[Config], object]] = {
    "trainer.micro_batch_size": _micro_batch_size,
    "num_threads": lambda config: config.threads,
}


def inherit(config: Config, saved: Config) -> None:
    """Keep what the run fixed at its start, where the config leaves it open."""
    if "candidates" in config.optimizer:
        config.optimizer = dict(saved.optimizer)
        config.choices["optimizer"] = saved.choices["optimizer"]
    for name, node in open_warmups(config).items():
        node["warmup_steps"] = (
            saved.nodes("scheduler").get(name, saved.scheduler).get("warmup_steps")
        )
    # A run from before this key existed keeps its objective, whatever the YAML file says today.
    if "balancing_loss" not in saved.model and config.choices.get("model") == "hf_causal_lm":
        config.model.pop("balancing_loss", None)
    for name in ("entity", "name", "group", "tags"):
        if not getattr(config.logger, name):
            setattr(config.logger, name, getattr(saved.logger, name))
    if (config.trainer.sampling, saved.trainer.sampling) == ("auto", "uniform"):
        config.trainer.sampling = "uniform"  # as in every run from before there were `weights`
    per_process = config.trainer.batch_size_per_process
    if per_process and per_process == saved.trainer.batch_size_per_process:
        config.trainer.batch_size = saved.trainer.batch_size


def open_warmups(config: Config) -> dict[str, dict[str, Any]]:
    """The run's scheduler (""), and those of phases, if their warm-up is still a share."""
    nodes = {"": config.scheduler} | {p.name: p.scheduler for p in config.trainer.phases}
    return {
        name: node
        for name, node in nodes.items()
        # A phase's own share replaces the number that it would take over from the run.
        if node.get("warmup_steps", None if _only_a_share(node) else 0) is None
    }


def _only_a_share(node: dict[str, Any]) -> bool:
    return "warmup_ratio" in node and "_target_" not in node


def reopen_layout(saved: Config, overrides: Sequence[str]) -> None:
    """Let `sharding=auto` choose again for today's hardware, unless the overrides name a layout."""
    chosen = ("sharding", "trainer.micro_batch_size", "trainer.activation_checkpointing")
    if saved.choices["sharding"] == "auto" and not any(o.startswith(chosen) for o in overrides):
        saved.sharding.strategy = "auto"


def changed_keys(config: Config, saved: Config) -> dict[str, str]:
    """Every key whose value changed, each with a line that shows how.

    An argument that one of the two leaves out has the default of its `_target_`.
    """
    new, old = flatten(config.plain()), flatten(saved.plain())
    changes = {}
    for key in old | new:
        both = key in old and key in new
        default = ... if both else _default(key, old, new)
        if not _same(old.get(key, default), new.get(key, default)):
            unset = "unset" if default is ... else f"{default} (the default)"
            changes[key] = f"{key}: {old.get(key, unset)} -> {new.get(key, unset)}"
    return changes


def differences(config: Config, saved: Config) -> dict[str, str]:
    """The changed keys that belong to the experiment."""
    fixed = {}
    for key, read in _FIXED_IF_EXACT.items() if config.exact and saved.exact else ():
        if read(config) != read(saved):
            fixed[key] = f"{key}: {read(saved)} -> {read(config)}, which exact=true keeps fixed"
    why = ", which trainer.patience and scheduler=plateau depend on"
    return fixed | {
        key: line + why * _matches(key, STEERING)
        for key, line in changed_keys(config, saved).items()
        if is_experiment(key, config) and not only_locates_files(key, config, saved)
    }


def is_experiment(key: str, config: Config) -> bool:
    """By the key's name. The user's own keys count where they are used."""
    if _matches(key, STEERING):
        schedulers = config.nodes("scheduler").values()
        plateau = any(str(node.get("_target_")).endswith("Plateau") for node in schedulers)
        return bool(config.trainer.patience or plateau)
    return key.partition(".")[0] in BUILT_IN and not _matches(key, NOT_THE_EXPERIMENT)


def _matches(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def branch_command(run_dir: Path, step: int | str = "last", skip_to: int | None = None) -> str:
    """For messages. With `skip_to`, it passes over the batches from `step` up to that update."""
    skip = [] if skip_to is None else ["--skip", str(skip_to - int(step))]
    names = (f"{run_dir}-branch{f'-{n}' * (n > 1)}" for n in itertools.count(1))
    new = f"run_dir={next(name for name in names if not os.path.exists(name))}"
    return shlex.join(["isotrain", "branch", str(run_dir), "--checkpoint", str(step), *skip, new])


def _default(key: str, old: dict[str, Any], new: dict[str, Any]) -> Any:
    """What the constructor takes for this argument when it is left out; `...` if unknown."""
    node, _, name = key.rpartition(".")
    path = new.get(f"{node}._target_")
    if path is None or path != old.get(f"{node}._target_") or node.split(".")[0] not in BUILT_IN:
        return ...
    if name in ("_recursive_", "_info_"):
        return True
    parameter = targets.parameters(targets.locate({"_target_": path}, node)).get(name)
    if parameter is None:
        return ...
    if parameter.default is parameter.empty:
        return None  # it is filled in from the data, for null too
    return list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default


def _same(old: object, new: object) -> bool:
    # A path becomes absolute once it exists, which the run itself may have brought about.
    return old == new or (isinstance(old, str) and os.path.abspath(os.path.expanduser(old)) == new)


def _stretch(config: Config) -> str:
    names = targets.parameters(targets.locate(config.scheduler, "scheduler"))
    if any(name in names and config.scheduler.get(name) is None for name in LENGTHS):
        return "The warm-up stays and the rest of the schedule stretches, so the rate may jump up."
    return "The schedule keeps the lengths that its config states."


def check_resume(
    config: Config, saved: Config, same_data: bool, overrides: Sequence[str]
) -> list[str]:
    """Refuse another experiment. Returns what the user should hear about the allowed changes."""
    changes, notes = differences(config, saved), []
    old, new = saved.trainer, config.trainer
    keys = {override.lstrip("+").partition("=")[0] for override in overrides}
    keys |= dependants(keys, config.interpolations).keys()
    if new.max_steps > old.max_steps and keys.intersection(LENGTH_KEYS):
        del changes["trainer.max_steps"]
        notes.append(
            f"The run grows from {old.max_steps} to {new.max_steps} updates. {_stretch(config)}"
        )
    if not same_data:
        changes["data"] = "data: the content differs from what the run began with"
        changes["data"] += ", or an earlier release misread it (see docs/data.md)"
    if changes:
        raise UserError(
            f"{config.run_dir} holds another experiment, and was left as it is:\n  "
            + "\n  ".join(changes.values())
            + "\nUndo these changes, or name a new run_dir, or go on from this run's state with "
            + f"them: {branch_command(Path(str(config.run_dir)))} KEY=VALUE..."
        )
    notes += _moves(config, saved)
    if _micro_batch_size(config) != _micro_batch_size(saved):
        notes.append(
            f"trainer.micro_batch_size changes from {old.micro_batch_size} to "
            f"{new.micro_batch_size}: dropout masks and batch statistics, if any, change with it."
        )
    return notes


def as_it_finished(saved: Config, result: dict[str, Any] | None) -> Config:
    """The stored config of a run that is being made longer has the greater length already."""
    if not result or result.get("stopped_early"):
        return saved
    return replace(saved, trainer=replace(saved.trainer, max_steps=result["step"]))


def finished_note(run_dir: Path, result: dict[str, Any]) -> str:
    if result.get("stream_ended"):
        return f"{run_dir} is finished: its stream has ended."
    if result.get("stopped_early"):
        return f"{run_dir} stopped early. To go on: {branch_command(run_dir)} trainer.patience=null"
    return f"{run_dir} is finished. A larger trainer.max_steps continues it."


def _moves(config: Config, saved: Config) -> list[str]:
    """The changed locations whose content cannot be compared in full, as the built-in data's is."""
    ours = str(config.data.get("_target_")).startswith("isotrain.data.")
    limits = {"model": "The content is not compared.", "data": "Only some samples are compared."}
    return [
        f"{line}, which is taken for a move of the same files. {limits[group]}"
        for key, line in changed_keys(config, saved).items()
        if (group := key.partition(".")[0]) == "model" or (group == "data" and not ours)
    ]
