"""Records in CSV and TSV files, as scripts and spreadsheets write them."""

import collections
import csv
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from isotrain.data.readers.files import log, plain
from isotrain.data.readers.record import MAX_RECORD, TOO_LARGE, Columns, Record, lines, pick
from isotrain.errors import UserError

HEADER_WITHIN = 50  # lines
ONE_COLUMN = "\x1f"  # a separator that text does not hold


def read_table(
    file: Path, encoding: str, columns: Columns, delimiter: str | None
) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD)
    delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise UserError(f"data.delimiter must be one character or 'tab', not {delimiter!r}.")
    start, separator = _find_header(lines(file, encoding), columns, delimiter)
    dialect = _dialect(file, encoding, start, separator)
    rows = _rows(file, encoding, start, **dialect)
    _, header = next(rows, (start, []))
    try:
        found = columns.locate(header, f"{file}, line {start}")
    except UserError as error:
        hint = " If the line has several, set data.delimiter." if len(header) == 1 else ""
        raise UserError(f"{error}{hint}") from None
    width = _width(header)
    for (number, row), following in itertools.pairwise(itertools.chain(rows, [(0, [])])):
        where = f"{file}, line {number}"
        if not following[1] and plain(row[0]).rstrip(":") in ("total", "grand total", "sum"):
            others = (r for n, r in _rows(file, encoding, start, **dialect) if start < n < number)
            if len(row) < width or _sums_up(row[:width], others, where):
                log.warning(f"{where}: skipped what looks like a row of totals.")
                continue
        if _is_header(row, header, columns):  # joined files repeat it, each in its own order
            if width == 1:
                log.warning(f"{where}: skipped '{row[0]}', which repeats the header.")
            header, width, found = row, _width(row), columns.locate(row, where)
            continue
        if len(row) < width or "".join(row[width:]).strip():
            raise UserError(
                f"{where}: {len(row)} field(s), but the header has {width}. Put a value that holds "
                f"{separator!r} or a line break in double quotes, or set data.delimiter."
            )
        yield pick(where, found, row)


def _width(header: list[str]) -> int:
    return max(index for index, name in enumerate(header) if name.strip()) + 1


def _is_header(row: list[str], header: list[str], columns: Columns) -> bool:
    short = [cell for cell in row if len(cell) < 100]
    if row != header and not columns.among(short):
        return False
    # One matching name may be a word of the data, unless all the others match too.
    return len(columns.required) > 1 or set(map(plain, row)) | {""} == {"", *map(plain, header)}


def _sums_up(last: list[str], above: Iterable[list[str]], where: str) -> bool:
    """Whether a last row that begins with "Total" is unlike the rows above it, or their sum."""

    def kind(cell: str) -> str:
        return "text" if re.search(r"[^\W\d_eE]", cell) else "number" if cell.strip() else "blank"

    def value(cell: str) -> float:
        try:
            return float(cell)
        except ValueError:
            return math.nan  # such as 1,234

    alike, seen, sums, count = set(), set(), collections.defaultdict[int, float](float), 0
    kinds = list(map(kind, last))
    for row in above:
        count += 1
        for column, cell in enumerate(row[: len(last)]):
            alike |= {column} if kind(cell) == kinds[column] else set()
            seen |= {column} if cell == last[column] else set()
            sums[column] += value(cell) if cell.strip() else 0
    if len(alike) < len(last) or set(kinds[1:]) == {"blank"}:
        return True
    if "text" in kinds[1:] or "number" not in kinds:
        return False
    for column in set(range(1, len(last))) - seen:
        total = value(last[column])
        if total == count or not abs(total - sums[column]) > 0.01 * abs(total):
            return True
    log.warning(f"{where}: kept '{last[0]}' as a record, since it does not add up the rows above.")
    return False


def _swallowed(rows: Iterable[tuple[int, list[str]]], separator: str, padded: bool) -> int | None:
    """The line on which a stray quote makes one value of lines that are each a whole row.

    Such a value may be meant, in a file that has more values with line breaks of the usual kind.
    """
    first, balance = None, 0
    for number, row in rows:
        if len(row) < 2 or "\n" not in (text := separator.join(row)):
            continue
        parts = [line for line in text.split("\n") if line.strip()]
        is_prose = separator != "\t" and not padded and f"{separator} " in text
        if is_prose or any(line.count(separator) != len(row) - 1 for line in parts):
            balance -= 1
        else:
            first, balance = first or number, balance + len(parts) - 1
    return first if balance >= 0 else None


def _rows(file: Path, encoding: str, start: int, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line on which it begins."""
    rest = (line for number, line in lines(file, encoding) if number >= start)
    reader, number = csv.reader(rest, strict=True, **dialect), start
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


def _dialect(file: Path, encoding: str, start: int, separator: str) -> dict[str, Any]:
    rest = (line for number, line in lines(file, encoding) if number >= start and line.strip())
    first = csv.reader(itertools.islice(rest, 2), delimiter=separator)
    # Spaces belong to the text, unless both the header and the first row are typed as "a, b".
    padded = all(any(cell.startswith(" ") for cell in row[1:]) for row in first)
    dialect = {"delimiter": separator, "skipinitialspace": padded}
    try:
        stray = _swallowed(_rows(file, encoding, start, **dialect), separator, padded)
    except UserError:  # it comes again when the rows are read
        stray = start if separator == "\t" else None
    if stray and separator == "\t":  # spreadsheets quote in TSV, and most scripts do not
        log.warning(f"{file} is not quoted as CSV is; assumed that its quotes are text.")
        dialect["quoting"] = csv.QUOTE_NONE
    elif stray:
        raise UserError(
            f"{file}, line {stray}: a quoted value runs over lines that each look like a row. If "
            "they are rows, put each value that holds a quote in quotes, and double that quote "
            '(""). If it is one value, save the records as JSONL.'
        )
    return dialect


def _find_header(
    numbered: Iterator[tuple[int, str]], columns: Columns, delimiter: str | None
) -> tuple[int, str]:
    """The line and the separator with which most of the columns are named."""
    wanted = set(map(plain, [*columns.required, *columns.optional]))
    best, previous = ((-1, 0), 1, ","), 0
    for number, line in itertools.islice(numbered, HEADER_WITHIN):
        if not line.strip():
            continue
        for separator in delimiter or [ONE_COLUMN, *",;\t|"]:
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
