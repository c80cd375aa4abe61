"""One record, and what the readers of all formats need to make it."""

import json
import math
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isotrain.data.readers.files import open_text, plain
from isotrain.errors import UserError, suggest

MAX_RECORD = 2**24  # characters. Without a limit, one unclosed quote would load the whole file.
TOO_LARGE = f"the record is over the limit of {MAX_RECORD:,} characters. Split it."


class ClassName(str):
    """A label that its file stores as a number, beside a list of the names."""

    number: int


class Record(dict[str, Any]):
    """The columns that were asked for, by the names they were asked for with."""

    def __init__(self, where: str, values: Iterable[tuple[str, Any]]) -> None:
        super().__init__(values)
        self.where = where  # the file and the line, for messages

    def text(self, column: str) -> str:
        value = self[column]
        if isinstance(value, bool | int | float) and math.isfinite(value):
            return json.dumps(value)  # as a CSV file would hold it
        if not isinstance(value, str):
            found = "null" if value is None else reprlib.repr(value)
            raise UserError(f"{self.where}: '{column}' must be text, but is {found}.")
        if len(value) > MAX_RECORD:
            raise UserError(f"{self.where}: {TOO_LARGE}")
        if (not value.isascii() and re.search("[\ud800-\udfff]", value)) or "\0" in value:
            raise UserError(f"{self.where}: '{column}' holds a NUL or half a surrogate pair.")
        return value

    def filled(self, column: str) -> str:
        if not (value := self.text(column)).strip():
            raise UserError(f"{self.where}: '{column}' is empty. Fill it or remove the record.")
        return value

    def blank(self, column: str) -> bool:
        """Whether the column is absent, null, NaN or empty."""
        value = self[column]
        return value is None or value != value or (isinstance(value, str) and not value.strip())

    def number(self, column: str, decimal: str = ".") -> float:
        """A finite number. The decimal sign is never guessed, since 1,234 has two readings."""
        if isinstance(self[column], ClassName):
            return float(self[column].number)
        value = self.text(column).strip().replace("\N{MINUS SIGN}", "-")
        sign = decimal if isinstance(self[column], str) else "."
        if not re.fullmatch(rf"[+-]?(\d+[{sign}]?\d*|[{sign}]\d+)([eE][+-]?\d+)?", value):
            hint = ' For decimal commas, pass decimal=",".' if "," in value and sign == "." else ""
            raise UserError(
                f"{self.where}: '{column}' must be a number such as 1234{sign}5, "
                f"but is {value!r:.40}.{hint}"
            )
        return float(value.replace(sign, "."))


@dataclass
class Columns:
    """What to read. An optional column that a file lacks is None in its records."""

    required: Sequence[str]
    optional: Sequence[str] = ()

    def locate(self, names: Sequence[str], where: str) -> dict[str, int | None]:
        """The position of each column among a file's names."""
        positions = {}
        for column in [*self.required, *self.optional]:
            found = [index for index, name in enumerate(names) if name == column]
            found = found or [i for i, name in enumerate(names) if plain(name) == plain(column)]
            if len(found) > 1:
                raise UserError(f"{where}: there are {len(found)} columns '{column}'. Rename one.")
            if not found and column in self.required:
                hint = suggest(column, [name.strip()[:30] for name in names[:20] if name.strip()])
                raise UserError(f"{where}: there is no column '{column}'. {hint}")
            positions[column] = found[0] if found else None
        return positions

    def among(self, names: Iterable[str]) -> bool:
        return set(map(plain, self.required)) <= set(map(plain, names))


def pick(where: str, positions: dict[str, int | None], row: Sequence[Any]) -> Record:
    return Record(where, ((name, None if i is None else row[i]) for name, i in positions.items()))


def lines(file: Path, encoding: str) -> Iterator[tuple[int, str]]:
    with open_text(file, encoding) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                raise UserError(f"{file}, line {number}: {TOO_LARGE}")
            yield number, line.removeprefix("\ufeff")  # joined files keep their marks
