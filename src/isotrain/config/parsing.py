"""Check plain values against type annotations, and put pydantic's objections in our words.

OmegaConf's structured configs know neither `Literal` nor ranges, and cannot check a constructor.
A text in an `Annotated` type says what the type accepts.
"""

import dataclasses
import functools
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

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
# Numbers pass for text, as in run_dir=2024.
_SETTINGS = ConfigDict(extra="forbid", coerce_numbers_to_str=True, arbitrary_types_allowed=True)


def parse(value: Any, kind: Any, key: str) -> Any:
    """`value` as `kind`, with dataclasses built. `key` names it in errors."""
    try:
        (parsed,) = _adapter(kind).validate_python([value])
    except ValidationError as error:
        raise UserError(_explain(value, kind, key, error.errors()[0]["loc"][1:])) from None
    if isinstance(value, bool) and not isinstance(parsed, bool):
        raise UserError(_explain(value, kind, key, ()))
    return value if (type(value), type(parsed)) == (int, float) else parsed


def fits_in_yaml(kind: Any) -> bool:
    """Whether `parse` can judge this annotation. Of `lr: float | Tensor`, it judges the number."""
    if get_origin(kind) is Annotated:
        return fits_in_yaml(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return all(
            fits_in_yaml(o) or getattr(o, "__name__", "") == "Tensor" for o in get_args(kind)
        )
    return (get_origin(kind) or kind) in (*_NAMES, Literal)


@functools.cache
def _adapter(kind: Any) -> TypeAdapter:
    return TypeAdapter(list[kind], config=_SETTINGS)  # a bare dataclass would take no settings


def _explain(value: Any, kind: Any, key: str, place: Sequence[Any]) -> str:
    for step in place:
        if dataclasses.is_dataclass(kind):
            prefix, hints = f"{key}." if key else "", get_type_hints(kind, include_extras=True)
            key = f"{prefix}{step}"
            if step not in hints:
                return f"Unknown key '{key}'. {suggest(key, [prefix + name for name in hints])}"
            if step not in value:
                return f"The config lacks the key '{key}'."
            kind, value = hints[step], value[step]
        elif get_origin(kind) is list:
            kind, value = get_args(kind)[0], value[step]
        else:
            break
    options = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    words = [str(word) for o in options if get_origin(o) is Literal for word in get_args(o)]
    hint = suggest(value, words, only_near=True) if isinstance(value, str) else ""
    return f"{key} must be {' or '.join(map(_word, options))}, not {value!r}. {hint}".rstrip()


def _word(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return arguments[1] if isinstance(arguments[1], str) else _word(arguments[0])
    if origin is Literal:
        return " or ".join(map(str, arguments))
    return "a mapping" if dataclasses.is_dataclass(kind) else _NAMES.get(origin or kind, "a tensor")
