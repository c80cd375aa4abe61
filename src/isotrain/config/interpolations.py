"""What follows from `${...}`: keys of the user's own, and values that only locate files."""

import dataclasses
import difflib
import math
import os
import re
import time
from typing import Any

from omegaconf import OmegaConf

from isotrain.config import flatten, load_config, secrets
from isotrain.config.request import set_value, value_at
from isotrain.config.schema import (
    BUILT_IN,
    CheckpointConfig,
    Config,
    LoggerConfig,
    ShardingConfig,
    TrainerConfig,
)
from isotrain.errors import UserError

OUTPUT_DIR = "hydra:runtime.output_dir"
NO_PACKAGE_LINE = (
    "The experiment's file must begin with the line `# @package _global_`. "
    "Without it, Hydra puts its keys under `experiment`, where nothing reads them."
)
_RESERVED = ("format", "derived", "choices", "interpolations", "user_keys")  # config.yaml has them
_SECTIONS = {"trainer": TrainerConfig, "checkpoint": CheckpointConfig, "sharding": ShardingConfig}
_OPEN = ("model", "data", "optimizer", "scheduler", "project")  # they take any key
_LOCATION_NAME = re.compile(r"(.*[._])?(path|dir|directory|root|folder|file)s?")
_SCRATCH_NAME = re.compile(r".*\.(cache|log|out|output|save|tmp)_(dir|folder|path)")


def offer_arithmetic() -> None:
    """`${mul:A,B,...}` and `${div:A,B}`, unless the user has resolvers of these names."""

    def div(a: Any, b: Any) -> Any:  # OmegaConf 2.4 would object to an int for a float
        return a // b if isinstance(a % b, int) and not a % b else a / b  # a count stays whole

    resolvers: dict[str, Any] = {"mul": lambda *factors: math.prod(factors), "div": div}
    for name, resolver in resolvers.items():
        if not OmegaConf.has_resolver(name):
            OmegaConf.register_new_resolver(name, resolver)


def references(key: str, template: Any) -> set[str]:
    """The keys that the value of `key` refers to. A resolver's call counts as `name:argument`."""
    found = set()
    for name in re.findall(r"\$\{\s*(?:oc\.select:\s*)?([\w.:%-]+)", str(template)):
        levels = len(name) - len(name.lstrip("."))  # ${.sibling}, ${..uncle}
        found.add(".".join([*key.split(".")[:-levels], name.strip(".")]) if levels else name)
    return found


def referenced(interpolations: dict[str, Any]) -> set[str]:
    return {name for item in interpolations.items() for name in references(*item)}


def uses_run_dir(interpolations: dict[str, Any]) -> bool:
    return bool(referenced(interpolations) & {"run_dir", OUTPUT_DIR})


def fresh_run_dir() -> str:
    return os.path.abspath(f"outputs/{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(3).hex()}")


def relocate(config: Config, run_dir: str | os.PathLike | None) -> Config:
    """A copy for another run folder, in which paths into the old folder lead into the new."""
    old, new = config.run_dir, run_dir and os.fspath(run_dir)

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [moved(item) for item in value]
        if isinstance(value, str) and old and new and os.path.isabs(old):
            return re.sub(rf"(?<![\w.-]){re.escape(old)}(?![^/])", lambda _: str(new), value)
        return value

    copy = load_config(moved(config.plain()) | {"run_dir": new})
    copy.asked = moved(config.asked)
    return copy


def hide_environment(values: dict[str, Any]) -> dict[str, Any]:
    """Put templates back in place of text from the environment.

    The schema's own keys are choices and names, which the engine reads directly, so they stay.
    """
    templates = values["interpolations"]
    variables = {name[7:] for name in referenced(templates) if name.startswith("oc.env:")}
    for key in dependants({f"oc.env:{name}" for name in variables}, templates):
        section, _, rest = key.partition(".")
        is_open = section in _OPEN or section not in BUILT_IN
        is_open |= section == "logger" and rest not in vars(LoggerConfig())
        value = value_at(values, key)
        if is_open and not key.endswith("_target_") and value is not None:
            set_value(values, key, secrets.hidden(value, variables))
    return values


def unused(user_keys: Any, interpolations: dict[str, Any]) -> list[str]:
    used = {name.partition(".")[0] for name in referenced(interpolations)}
    return [str(key) for key in user_keys if key not in used]


def check_user_keys(values: dict[str, Any], interpolations: dict[str, Any]) -> None:
    """A key that nothing refers to, and that looks like a built-in one, is a mistake."""
    if taken := [key for key in _RESERVED if key in values]:
        raise UserError(f"A run's config.yaml needs the key '{taken[0]}'. Give yours another name.")
    nested = {
        field.name: f"{section}.{field.name}"
        for section, kind in _SECTIONS.items()
        for field in dataclasses.fields(kind)
    }
    built_in = [key for key in (*BUILT_IN, "experiment") if key not in _RESERVED]
    for key in unused([key for key in values if key not in BUILT_IN], interpolations):
        if key == "experiment":
            raise UserError(NO_PACKAGE_LINE)
        near = [name for name in built_in if len(key) > 2 and name.startswith(key)]
        near += difflib.get_close_matches(key, built_in, cutoff=0.75)
        near += [nested[name] for name in difflib.get_close_matches(key, nested, cutoff=0.85)]
        if meant := nested.get(key) or (near and near[0]):
            raise UserError(
                f"Unknown key '{key}'. Did you mean '{meant}'? "
                f"(If it is a key of your own, refer to it somewhere as ${{{key}}}.)"
            )


def only_locates_files(key: str, config: Config, saved: Config) -> bool:
    """Whether a value that differs between the two says where files are, and nothing else."""
    new, old = flatten(config.plain()), flatten(saved.plain())
    if not (_is_text(new.get(key)) and _is_text(old.get(key))):
        return False
    # The data's content is compared instead.
    if _SCRATCH_NAME.fullmatch(key) or (key.startswith("data.") and _LOCATION_NAME.fullmatch(key)):
        return True

    def pattern(name: str, template: str) -> str:
        """What the template gives for any locations, with all else as it is now."""
        parts = re.split(r"(\$\{[^{}]*\})", template)
        pairs = ((part, min(references(name, part), default=None)) for part in parts)
        return "".join(
            re.escape(part) if found is None else value_of(found) for part, found in pairs
        )

    def value_of(name: str) -> str:
        if ":" in name:  # a resolver
            locates = name.startswith(("hydra:runtime.", "oc.env:"))
            return "/.*" if locates else "(?!)"
        if name != "run_dir" and isinstance(template := config.interpolations.get(name), str):
            return pattern(name, template)
        value, named = new.get(name), name.startswith("paths.") or _LOCATION_NAME.fullmatch(name)
        is_location = isinstance(value, str) and (named or os.path.isabs(value))
        return ".+" if is_location else re.escape(str(value))

    # A run of the first release stores no templates, so the stored value must fit today's.
    written = config.interpolations.get(key)
    if written is None or saved.interpolations.get(key, written) != written:
        return False
    templates, values = _as_list(written), _as_list(old[key])
    pairs = zip(templates, values, strict=False)
    return len(templates) == len(values) and all(
        re.fullmatch(pattern(key, str(template)), value) for template, value in pairs
    )


def dependants(keys: set[str], templates: dict[str, Any]) -> dict[str, Any]:
    """The templates that refer to one of `keys`, directly or through another."""
    found = {
        key: template
        for key, template in templates.items()
        if any(overlap(name, other) for name in references(key, template) for other in keys)
    }
    return found if found.keys() <= keys else dependants(keys | found.keys(), templates)


def overlap(one: str, other: str) -> bool:
    """Whether two keys are the same, or one lies within the other."""
    return f"{one}.".startswith(f"{other}.") or other.startswith(f"{one}.")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_text(value: Any) -> bool:
    values = _as_list(value)
    return bool(values) and all(isinstance(item, str) for item in values)
