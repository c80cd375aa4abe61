"""Named columns from JSONL, JSON, CSV, TSV, Parquet and Arrow files, one record at a time."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from isotrain.data import origin
from isotrain.data.readers.files import (
    BLOCK,
    Paths,
    entries,
    open_bytes,
    open_text,
    plain,
    reading,
    split_places,
    suffix,
    text_encoding,
)
from isotrain.data.readers.json_files import read_json
from isotrain.data.readers.record import ClassName, Columns, Record, pick
from isotrain.data.readers.split_names import by_split
from isotrain.data.readers.tables import read_table
from isotrain.errors import UserError, require

JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
RECORD_SUFFIXES = JSON_SUFFIXES | {".csv", ".tsv", ".parquet"}
ARROW = ".arrow"  # as `datasets` stores a split. A folder's are not looked for.


def read_records(
    path: Paths,
    columns: Sequence[str],
    optional: Sequence[str] = (),
    encoding: str | None = None,
    delimiter: str | None = None,
    split: Literal["train", "val", "test"] = "train",
) -> Iterator[Record]:
    """The given columns of a file, a folder or a glob. Letter case and stray spaces may differ.

    Where the files are named as splits, only those of `split` are read.
    """
    if listed := by_split([(entry, (entry.name,)) for entry in entries(path)]):
        raise UserError(f"{path} lists the splits {', '.join(listed)}. Read each by itself.")
    found = split_places(path, None, None, RECORD_SUFFIXES)
    if not (places := dict(zip(("train", "val", "test"), found, strict=True)).get(split)):
        raise UserError(f"{path} has no split '{split}'.")
    for file, _ in places:
        yield from read_file(file, Columns(columns, optional), encoding, delimiter)


def read_file(
    file: Path, columns: Columns, encoding: str | None = None, delimiter: str | None = None
) -> Iterator[Record]:
    origin.note_files([file])
    if suffix(file) in (".parquet", ARROW):
        records = _columnar(file, columns)
    else:
        encoding = text_encoding(file, encoding)
        with open_text(file, encoding) as stream:
            first = next(filter(None, map(str.lstrip, iter(lambda: stream.read(BLOCK), ""))), "")
        if not first:
            records = iter([])
        elif suffix(file) in JSON_SUFFIXES or first.startswith(("{", "[{")):
            records = read_json(file, encoding, columns, first)
        else:
            records = read_table(file, encoding, columns, delimiter)
    if (record := next(records, None)) is None:
        raise UserError(f"{file} has no records.")
    yield record
    yield from records


def class_names(file: Path, column: str) -> list[str] | None:
    """The classes that a Parquet or Arrow file declares for a column, in their order."""
    if suffix(file) not in (".parquet", ARROW):
        return None
    with _open_columnar(file) as (_, schema):
        found = [names for name, names in _classes(schema).items() if plain(name) == plain(column)]
    return list(map(str, found[0].values())) if found else None


def _columnar(file: Path, columns: Columns) -> Iterator[Record]:
    with _open_columnar(file) as (batches, schema):
        found = columns.locate(schema.names, str(file)).values()
        names = [schema.names[index] for index in set(found) if index is not None]
        if suffix(file) == ".parquet":
            batches = batches.iter_batches(256, columns=names, use_threads=False)
        positions, classes = columns.locate(names, str(file)), _classes(schema)
        rows = (row for batch in batches for row in batch.select(names).to_pylist())
        for number, row in enumerate(rows, 1):
            values = [classes[n].get(row[n]) if n in classes else row[n] for n in names]
            yield pick(f"{file}, row {number}", positions, values)


@contextmanager
def _open_columnar(file: Path) -> Iterator[tuple[Any, Any]]:
    parquet, arrow = require("pyarrow.parquet", "parquet"), require("pyarrow", "parquet")
    try:
        with reading(file), open_bytes(file) as stream:
            if suffix(file) == ".parquet":
                table = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                yield table, table.schema_arrow
            else:
                batches = arrow.ipc.open_stream(stream)
                yield batches, batches.schema
    except arrow.ArrowException as error:
        raise UserError(f"{file} is not a whole {suffix(file)[1:].title()} file: {error}") from None


def _classes(schema: Any) -> dict[str, dict[int, ClassName]]:
    """Hugging Face stores a ClassLabel as its number, or as -1 where there is no label."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    classes: dict[str, dict[int, ClassName]] = {}
    for column, feature in about.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            classes[column] = dict(enumerate(map(ClassName, feature["names"])))
            for number, name in classes[column].items():
                name.number = number
    return classes
