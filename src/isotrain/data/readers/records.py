"""Named columns from JSONL, JSON, CSV, TSV and Parquet files, one record at a time."""

import collections
import csv
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from isotrain.data.readers.files import (
    find_files,
    log,
    open_bytes,
    open_text,
    plain,
    reading,
    suffix,
)
from isotrain.errors import UserError, require, suggest

MAX_RECORD = 2**24  # characters. Without a limit, one unclosed quote would load the whole file.
TOO_LARGE = f"the record is over the limit of {MAX_RECORD:,} characters. Split it."
HEADER_WITHIN = 50  # lines
ONE_COLUMN = "\x1f"  # a separator that text does not hold
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
RECORD_SUFFIXES = JSON_SUFFIXES | {".csv", ".tsv", ".parquet"}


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
            found = "null" if value is None else f"{value!r:.40}"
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

    def number(self, column: str, decimal: str = ".") -> float:
        """A finite number. The decimal sign is never guessed, since 1,234 has two readings."""
        value = self.text(column).strip().replace("\N{MINUS SIGN}", "-")
        sign = decimal if isinstance(self[column], str) else "."
        if not re.fullmatch(rf"[+-]?(\d+[{sign}]?\d*|[{sign}]\d+)([eE][+-]?\d+)?", value):
            hint = ' For decimal commas, pass decimal=",".' if "," in value and sign == "." else ""
            raise UserError(
                f"{self.where}: '{column}' must be a number such as 1234{sign}5, "
                f"but is {value!r:.40}.{hint}"
            )
        return float(value.replace(sign, "."))


def read_records(path: str | Path, columns: Sequence[str]) -> Iterator[Record]:
    """The given columns of a file, a folder or a glob. Letter case and stray spaces may differ."""
    for file in find_files(path, RECORD_SUFFIXES):
        if suffix(file) == ".parquet":
            records = _parquet(file, columns)
        else:
            first = next((line for _, line in _lines(file) if line.strip()), "").lstrip()
            is_json = suffix(file) in JSON_SUFFIXES or first.startswith(("{", "[{"))
            records = (_json if is_json else _table)(file, columns) if first else iter([])
        empty = True
        for record in records:
            empty = False
            yield record
        if empty:
            raise UserError(f"{file} has no records.")


def _locate(columns: Sequence[str], names: Sequence[str], where: str) -> list[int]:
    """The position of each column among a file's names."""
    positions = []
    for column in columns:
        found = [index for index, name in enumerate(names) if name == column]
        found = found or [i for i, name in enumerate(names) if plain(name) == plain(column)]
        if len(found) > 1:
            raise UserError(f"{where}: there are {len(found)} columns '{column}'. Rename one.")
        if not found:
            hint = suggest(column, [name.strip()[:30] for name in names[:20] if name.strip()])
            raise UserError(f"{where}: there is no column '{column}'. {hint}")
        positions += found
    return positions


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    with open_text(file) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD + 1), ""), 1):
            if len(line) > MAX_RECORD:
                raise UserError(f"{file}, line {number}: {TOO_LARGE}")
            yield number, line.removeprefix("\ufeff")  # joined files keep their marks


def _json(file: Path, columns: Sequence[str]) -> Iterator[Record]:
    for where, value in _json_values(file):
        if not isinstance(value, dict):
            raise UserError(f"{where}: expected a JSON object, but found {value!r:.40}.")
        values = list(value.values())
        found = _locate(columns, list(value), where)
        yield Record(where, zip(columns, (values[index] for index in found), strict=True))


def _json_values(file: Path) -> Iterator[tuple[str, Any]]:
    lines = _lines(file)
    for number, line in lines:
        try:
            if line.lstrip().startswith("["):  # an array, which is read whole
                array = json.loads(line + "".join(rest for _, rest in lines))
                yield from ((f"{file}, record {i}", value) for i, value in enumerate(array, 1))
            elif line.strip():
                yield f"{file}, line {number}", json.loads(line.rstrip())
        except json.JSONDecodeError as error:
            raise UserError(
                f"{file}, line {number + error.lineno - 1}: not valid JSON ({error.msg}, column "
                f"{error.colno}). Write one object on each line, or one array of objects."
            ) from None


def _table(file: Path, columns: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD)
    start, separator = _find_header(file, columns)
    rows = _rows(file, start, **_dialect(file, start, separator))
    _, header = next(rows, (start, []))
    found = _locate(columns, header, f"{file}, line {start}")
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    for (number, row), following in itertools.pairwise(itertools.chain(rows, [(0, [])])):
        where = f"{file}, line {number}"
        if not following[1] and plain(row[0]).rstrip(":") in ("total", "grand total", "sum"):
            log.warning(f"{where}: skipped what looks like a row of totals.")
        elif len(row) < width or "".join(row[width:]).strip():
            raise UserError(
                f"{where}: {len(row)} field(s), but the header has {width}. "
                f"Put a value that holds {separator!r} or a line break in double quotes."
            )
        elif row != header:  # joined files repeat it
            yield Record(where, zip(columns, (row[index] for index in found), strict=True))


def _rows(file: Path, start: int, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line on which it begins."""
    lines = (line for number, line in _lines(file) if number >= start)
    reader, number = csv.reader(lines, strict=True, **dialect), start
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield number, row
            number = start + reader.line_num
    except csv.Error as error:
        cause = TOO_LARGE if "limit" in str(error) else f"{error}."
        raise UserError(
            f"{file}, line {number}: {cause} Check that each quote is closed, and that a quote "
            'inside a value is doubled ("").'
        ) from None


def _dialect(file: Path, start: int, separator: str) -> dict[str, Any]:
    lines = (line for number, line in _lines(file) if number >= start and line.strip())
    first = csv.reader(itertools.islice(lines, 2), delimiter=separator)
    # Spaces belong to the text, unless both the header and the first row are typed as "a, b".
    padded = all(any(cell.startswith(" ") for cell in row[1:]) for row in first)
    dialect = {"delimiter": separator, "skipinitialspace": padded}
    if separator == "\t":  # spreadsheets quote in TSV, and most scripts do not
        try:
            collections.deque(_rows(file, start, **dialect), maxlen=0)
        except UserError:
            log.warning(f"{file} is not quoted as CSV is; assumed that its quotes are text.")
            dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _find_header(file: Path, columns: Sequence[str]) -> tuple[int, str]:
    """The line and the separator with which most of the columns are named."""
    wanted, best, previous = set(map(plain, columns)), ((-1, 0), 1, ","), 0
    for number, line in itertools.islice(_lines(file), HEADER_WITHIN):
        if not line.strip():
            continue
        for separator in [ONE_COLUMN, *",;\t|"]:
            row = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            names = [plain(name) for name in row if name.strip()]
            named = len(wanted.intersection(names))
            # With no match, the widest row is the one whose names the message should list.
            score = (named, 0 if named else len(names))
            # A lone column name right above a wider header is a title.
            after_title = best[1:] == (previous, ONE_COLUMN) and len(names) > 1
            if score > best[0] or (score == best[0] and after_title):
                best = (score, number, separator)
        previous = number
    return best[1:]


def _parquet(file: Path, columns: Sequence[str]) -> Iterator[Record]:
    parquet, arrow = require("pyarrow.parquet", "parquet"), require("pyarrow", "parquet")
    try:
        with reading(file), open_bytes(file) as stream:
            table = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            names = table.schema_arrow.names
            names = [names[index] for index in _locate(columns, names, str(file))]
            batches = table.iter_batches(256, columns=names, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                values = zip(columns, map(row.get, names), strict=True)
                yield Record(f"{file}, row {number}", values)
    except arrow.ArrowException as error:
        raise UserError(f"{file} is not a whole Parquet file: {error}") from None
