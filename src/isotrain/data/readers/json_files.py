"""Records in JSON: one on each line, in an array, or in an array under one key."""

import json
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from isotrain.data.readers.files import open_text, suffix
from isotrain.data.readers.record import Columns, Record, lines, pick
from isotrain.errors import UserError

_VALUE_START = re.compile(r"[^\s\ufeff]")
_decode = json.JSONDecoder().raw_decode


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
    one_object = first_line.endswith("}") and bool(rest)
    whole = head[0] == "[" or first_line == "{" or (suffix(file) == ".json" and not one_object)
    if whole:
        with open_text(file, encoding) as stream:
            yield from _parse(file, 1, stream.read())
    else:
        for number, line in lines(file, encoding):
            yield from _parse(file, number, line.rstrip())


def _parse(file: Path, line: int, text: str) -> Iterator[tuple[str, Any]]:
    """Each value of a text that begins on this line."""
    start = end = 0
    while found := _VALUE_START.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = _decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{file}, line {line + text.count(chr(10), start, error.pos)}: not valid JSON "
                f"({error.msg}, column {error.colno}). Write one object on each line, or one array "
                "of objects."
            ) from None
        except (RecursionError, ValueError) as error:
            cause = "a number is too long" if isinstance(error, ValueError) else "nested too deeply"
            raise UserError(f"{file}, line {line}: the JSON cannot be read ({cause}).") from None
        yield f"{file}, line {line}" if line > 1 or text[start] != "[" else str(file), value
