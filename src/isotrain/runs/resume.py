"""What may change when a run goes on, and what may not."""

import itertools
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from isotrain.config import Config, flatten, load_config, secrets, targets
from isotrain.config.interpolations import dependants, only_locates_files
from isotrain.config.request import request_of, set_value, typed_keys, value_at
from isotrain.config.saved import apply_overrides
from isotrain.config.schema import BUILT_IN, LENGTH_KEYS, LENGTHS, NOT_THE_EXPERIMENT, STEERING
from isotrain.errors import UserError

_MICRO_BATCH = "trainer.micro_batch_size"


def _micro_batch_size(config: Config) -> int | str:
    size: Any = config.trainer.micro_batch_size
    return size if size == "auto" else min(size, config.trainer.batch_size)


_FIXED_IF_EXACT: dict[str, Callable[[Config], object]] = {
    _MICRO_BATCH: _micro_batch_size,
    "num_threads": lambda config: config.threads,
}


def reopen(
    saved: Config, overrides: Sequence[str], config_dir: str | None = None, anew: bool = False
) -> Config:
    """A stored run's request, with overrides. To override what `auto` chose makes it a request."""
    typed = typed_keys(overrides)
    settled: list[str] = []
    layout = ("sharding", _MICRO_BATCH, "trainer.activation_checkpointing")
    if "sharding.strategy" in saved.asked and any(key.startswith(layout) for key in typed):
        settled += layout
    if any(key.startswith("optimizer.") for key in typed):
        settled += ["optimizer", "choices.optimizer"]
    request = request_of(saved, keep=lambda key: key.startswith(tuple(settled)))
    request.trainer.pause_at = None
    return apply_overrides(request, overrides, config_dir, anew)


def reuse(config: Config, saved: Config) -> None:
    """Take over what the run derived for its experiment, where the request is still the same."""
    now, then = config.plain(), saved.plain()
    for key, asked in saved.asked.items():
        # The length and the batch follow from other keys than their own.
        is_own = is_experiment(key, saved) and key not in (
            "trainer.max_steps",
            "trainer.batch_size",
        )
        if is_own and value_at(now, key) == asked:
            set_value(now, key, value_at(then, key))
    if "candidates" in config.optimizer:  # whichever they are today
        now["optimizer"], now["choices"]["optimizer"] = (
            then["optimizer"],
            saved.choices["optimizer"],
        )
    vars(config).update(vars(load_config(now)), asked=config.asked)
    for name in ("entity", "name", "group", "tags"):
        if not getattr(config.logger, name):
            setattr(config.logger, name, getattr(saved.logger, name))
    per_process = config.trainer.batch_size_per_process
    if per_process and per_process == saved.trainer.batch_size_per_process:
        config.trainer.batch_size = saved.trainer.batch_size


def changed_keys(config: Config, saved: Config) -> dict[str, str]:
    """Every key whose value changed, each with a line that shows how.

    An argument that one of the two leaves out has the default of its `_target_`.
    """
    new, old = flatten(config.stored()), flatten(saved.stored())
    changes = {}
    for key in old | new:
        both = key in old and key in new
        default = ... if both else _default(key, old, new)
        # A new argument that says nothing, as null or [], changes nothing.
        is_idle = not both and default in (None, ...) and (old | new)[key] in (None, [], {})
        if not is_idle and not _same(old.get(key, default), new.get(key, default)):
            unset = "unset" if default is ... else f"{default} (the default)"
            # A run of format 1 holds the text of the variable that today's config only names.
            hides = secrets.variables(new.get(key)) and not secrets.variables(old.get(key))
            before = "another text" if hides and key in old else old.get(key, unset)
            changes[key] = f"{key}: {before} -> {new.get(key, unset)}"
    return changes


def differences(config: Config, saved: Config, micro_batch_matters: bool = False) -> dict[str, str]:
    """The changed keys that belong to the experiment."""
    fixed, sizes = {}, [_micro_batch_size(one) for one in (saved, config)]
    if micro_batch_matters and sizes[0] != sizes[1]:
        line = "trainer.micro_batch_size: {} -> {}, which noise and batch statistics follow"
        fixed[_MICRO_BATCH] = line.format(*sizes)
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
    if (names := secrets.variables(new)) and old != new:
        return new == secrets.hidden(old, names) or old == secrets.without_environment(new)
    # A path becomes absolute once it exists, which the run itself may have brought about.
    return old == new or (isinstance(old, str) and os.path.abspath(os.path.expanduser(old)) == new)


def _stretch(config: Config) -> str:
    names = targets.parameters(targets.locate(config.scheduler, "scheduler"))
    if any(name in names and config.scheduler.get(name) is None for name in LENGTHS):
        return "The warm-up stays and the rest of the schedule stretches, so the rate may jump up."
    return "The schedule keeps the lengths that its config states."


def check_resume(
    config: Config,
    saved: Config,
    overrides: Sequence[str] = (),
    summary: Mapping[str, Any] = {},
    others: Sequence[str] = (),
) -> list[str]:
    """Refuse another experiment. Returns what the user should hear about the allowed changes.

    `summary` is the run's, and `others` are differences that the configs do not show.
    """
    matters = summary.get("micro_batch_matters")  # an earlier release did not measure it
    changes, notes = differences(config, saved, matters is not False), []
    old, new = saved.trainer, config.trainer
    keys = set(typed_keys(overrides))
    keys |= dependants(keys, config.interpolations).keys()
    if new.max_steps == summary.get("earlier_result", summary).get("step") and _has_result(summary):
        changes.pop("trainer.max_steps", None)  # the length that it had before it was made longer
    elif new.max_steps > old.max_steps and keys.intersection(LENGTH_KEYS):
        del changes["trainer.max_steps"]
        notes.append(
            f"The run grows from {old.max_steps} to {new.max_steps} updates. {_stretch(config)}"
        )
    if matters is False and not config.exact:
        changes.pop("trainer.sort_by_length", None)
    if matters is None and not config.exact and (line := changes.pop(_MICRO_BATCH, None)):
        notes.append(f"{line}, if the model has any.")
    if changes or others:
        raise refusal(Path(str(config.run_dir)), [*changes.values(), *others])
    return notes


def refusal(run_dir: Path, changes: Sequence[str]) -> UserError:
    return UserError(
        "\n  ".join([f"{run_dir} holds another experiment, and was left as it is:", *changes])
        + "\nUndo these changes, or name a new run_dir, or go on from this run's state with "
        + f"them: {branch_command(run_dir)} KEY=VALUE..."
    )


def _has_result(summary: Mapping[str, Any]) -> bool:
    return "earlier_result" in summary or summary.get("status") == "finished"


def finished_note(run_dir: Path, result: dict[str, Any]) -> str:
    if result.get("stream_ended"):
        return f"{run_dir} is finished: its stream has ended."
    if result.get("stopped_early"):
        return f"{run_dir} stopped early. To go on: {branch_command(run_dir)} trainer.patience=null"
    return f"{run_dir} is finished. A larger trainer.max_steps continues it."
