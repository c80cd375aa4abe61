"""Check plain values against type annotations.

OmegaConf's structured configs know neither `Literal` nor ranges, and cannot check a constructor.
"""

import dataclasses
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from isotrain.errors import UserError, suggest

_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
    NoneType: "null",
}


class Rule(NamedTuple):
    """Narrows an `Annotated` type."""

    wording: str
    holds: Callable[[Any], object]


def parse(value: Any, kind: Any, key: str) -> Any:
    """`value` as `kind`, with dataclasses built. `key` names it in errors."""
    if dataclasses.is_dataclass(kind):
        return _parse_fields(parse(value, dict, key), kind, f"{key}." if key else "")
    options = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    for option in options:
        if get_origin(option) is list and isinstance(value, list):
            return [parse(item, get_args(option)[0], key) for item in value]
        if _fits(value, option):
            return value
    if str in options and type(value) in (int, float):
        return str(value)  # run_dir=2024
    choices = [c for option in options if get_origin(option) is Literal for c in get_args(option)]
    words = [choice for choice in choices if isinstance(choice, str)]
    hint = suggest(value, words) if isinstance(value, str) else ""
    hint = f" {hint}" if hint.startswith("Did") else ""
    raise UserError(f"{key} must be {' or '.join(map(_word, options))}, not {value!r}.{hint}")


def _parse_fields(values: dict[str, Any], kind: Any, prefix: str) -> Any:
    hints = get_type_hints(kind, include_extras=True)
    for name in values:
        if name not in hints:
            valid = [prefix + known for known in hints]
            raise UserError(f"Unknown key '{prefix}{name}'. {suggest(prefix + name, valid)}")
    for field in dataclasses.fields(kind):
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in values:
            raise UserError(f"The config lacks the key '{prefix}{field.name}'.")
    return kind(**{name: parse(values[name], hints[name], prefix + name) for name in values})


def _fits(value: Any, kind: Any) -> bool:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        rules = [rule for rule in arguments[1:] if isinstance(rule, Rule)]
        return _fits(value, arguments[0]) and all(rule.holds(value) for rule in rules)
    if origin is Literal:
        return any(value == choice and type(value) is type(choice) for choice in arguments)
    if getattr(kind, "__name__", "") == "Tensor":
        return False  # YAML holds none, so `lr: float | Tensor` means a number
    if (origin or kind) not in _NAMES:
        return True  # not a type that YAML can hold: the constructor will judge
    return type(value) in ((int, float) if kind is float else (origin or kind,))


def _word(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return getattr(arguments[1], "wording", None) or _word(arguments[0])
    if origin is Literal:
        return " or ".join(map(str, arguments))
    return _NAMES.get(origin or kind, "a tensor")
