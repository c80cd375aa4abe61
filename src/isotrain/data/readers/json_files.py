"""Records in JSON: one on each line, in an array, or in an array under one key."""

import json
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from isotrain.data.readers.files import open_text, suffix
from isotrain.data.readers.record import Columns, Record, lines, pick
from isotrain.errors import UserError


def read_json(file: Path, encoding: str, columns: Columns, head: str) -> Iterator[Record]:
    """`head` is how the text begins."""
    for where, outer in _values(file, encoding, head):
        key = _records_key(outer, columns, where)
        many = outer if key is None else outer[key]
        for number, value in enumerate(many, 1) if isinstance(many, list) else [(0, many)]:
            place = f"{where}, record {number}" if number else where
            if not isinstance(value, dict):
                raise UserError(
                    f"{place}: expected a JSON object, but found {reprlib.repr(value)}."
                )
            yield pick(place, columns.locate(list(value), place), list(value.values()))


def _records_key(value: Any, columns: Columns, where: str) -> str | None:
    """The key under which an object holds the records, if it is not a record itself."""
    if not isinstance(value, dict):
        return None
    lists = {key: inner for key, inner in value.items() if isinstance(inner, list)}
    if not lists or columns.among(value):
        return None
    fitting = [
        key
        for key, inner in lists.items()
        if any(isinstance(item, dict) and columns.among(item) for item in inner)
    ]
    if len(fitting) > 1:
        raise UserError(
            f"{where}: there are records under each of {', '.join(fitting[:5])}. "
            "Save each list as a file of its own."
        )
    return fitting[0] if fitting else None


def _values(file: Path, encoding: str, head: str) -> Iterator[tuple[str, Any]]:
    first_line, rest = (part.strip() for part in head.partition("\n")[::2])
    is_first_of_many = first_line.endswith("}") and bool(rest)
    if head[0] == "[" or first_line == "{" or (suffix(file) == ".json" and not is_first_of_many):
        with open_text(file, encoding) as stream:
            yield str(file), _parse(file, 1, stream.read())
    else:
        for number, line in lines(file, encoding):
            if line.strip():
                yield f"{file}, line {number}", _parse(file, number, line.rstrip())


def _parse(file: Path, line: int, text: str) -> Any:
    """The value of a text that begins on this line."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file}, line {line + error.lineno - 1}: not valid JSON ({error.msg}, column "
            f"{error.colno}). Write one object on each line, or one array of objects."
        ) from None
    except (RecursionError, ValueError) as error:
        cause = "a number is too long" if isinstance(error, ValueError) else "nested too deeply"
        raise UserError(f"{file}, line {line}: the JSON cannot be read ({cause}).") from None
