"""What the user asked for, apart from what follows from it.

A job's config has every value filled in. Its `asked` keeps what each such key said before, such as
`{"scheduler.warmup_steps": None}`, so the request can always be had back.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from isotrain.config.schema import LENGTH_KEYS, Config, load_config


@contextlib.contextmanager
def deriving(config: Config) -> Iterator[None]:
    """Whatever this block changes in `config` is derived."""
    before = config.plain()
    yield
    config.asked = replaced_values(before, config.plain()) | config.asked


def request_of(config: Config, keep: Callable[[str], object] = lambda key: False) -> Config:
    """The config as it was asked. The derived keys that `keep` accepts count as asked."""
    asked = {key: value for key, value in config.asked.items() if not keep(key)}
    return load_config(with_values(config.plain(), asked))


def typed_keys(overrides: Sequence[str]) -> list[str]:
    return [override.lstrip("+~").partition("=")[0] for override in overrides]


def keep_typed_length(values: dict[str, Any], overrides: Sequence[str]) -> None:
    """The length that was typed last beats any other, such as an experiment file's epochs."""
    typed = [key for key in typed_keys(overrides) if key in LENGTH_KEYS and value_at(values, key)]
    for other in set(LENGTH_KEYS) - {*typed[-1:], "trainer.max_steps"} if typed else ():
        set_value(values, other, None)


def derived_values(config: Config) -> dict[str, Any]:
    values = config.plain()
    return {key: value_at(values, key) for key in reversed(config.asked)}


def with_derived(request: dict[str, Any], derived: dict[str, Any]) -> Config:
    config = load_config(with_values(request, derived))
    config.asked = {key: value_at(request, key) for key in reversed(derived)}
    return config


def replaced_values(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values of `old` that differ in `new`, by dotted key. An absent key counts as null."""
    found: dict[str, Any] = {}
    for key, value in new.items():
        before = old.get(key)
        grew = (
            isinstance(before, dict) and isinstance(value, dict) and before.keys() <= value.keys()
        )
        if grew and before:
            found |= replaced_values(before, value, f"{prefix}{key}.")
        elif before != value:
            found[f"{prefix}{key}"] = before
    return found


def value_at(values: Any, key: str, default: Any = None) -> Any:
    for name in key.split("."):
        if not isinstance(values, dict) or name not in values:
            return default
        values = values[name]
    return values


def set_value(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        values = values.setdefault(parent, {})
    values[name] = value


def with_values(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    values = copy.deepcopy(values)
    for key, value in changes.items():
        set_value(values, key, copy.deepcopy(value))
    return values
