"""Named columns from JSONL, JSON, CSV, TSV, Parquet and Arrow files, one record at a time."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from isotrain.data import origin
from isotrain.data.readers.files import (
    BLOCK,
    Paths,
    find_files,
    log,
    open_bytes,
    open_text,
    reading,
    suffix,
    text_encoding,
)
from isotrain.data.readers.json_files import read_json
from isotrain.data.readers.record import MAX_RECORD, TOO_LARGE, Columns, Record, pick
from isotrain.data.readers.split_names import by_split
from isotrain.data.readers.tables import HEADER_WITHIN, ONE_COLUMN, read_table
from isotrain.errors import UserError, require

__all__ = ["HEADER_WITHIN", "MAX_RECORD", "ONE_COLUMN", "TOO_LARGE", "Record", "read_records"]

JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
RECORD_SUFFIXES = JSON_SUFFIXES | {".csv", ".tsv", ".parquet"}
ARROW = ".arrow"  # as `datasets` stores a split. A folder's are not looked for.


def read_records(
    path: Paths,
    columns: Sequence[str],
    optional: Sequence[str] = (),
    encoding: str | None = None,
    delimiter: str | None = None,
) -> Iterator[Record]:
    """The given columns of a file, a folder or a glob. Letter case and stray spaces may differ."""
    files = find_files(path, RECORD_SUFFIXES)
    if splits := by_split([(file, file.parts[-2:]) for file in files]):
        log.warning(f"{path} holds the splits {', '.join(splits)}, which are all read as one.")
    for file in files:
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


def _columnar(file: Path, columns: Columns) -> Iterator[Record]:
    parquet, arrow = require("pyarrow.parquet", "parquet"), require("pyarrow", "parquet")
    kind, features = suffix(file)[1:].title(), {}
    try:
        with reading(file), open_bytes(file) as stream:
            if kind == "Parquet":
                table = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                schema = table.schema_arrow
            else:
                batches = arrow.ipc.open_stream(stream)
                schema = batches.schema
                about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
                features = about.get("info", {}).get("features", {})
            found = columns.locate(schema.names, str(file)).values()
            names = [schema.names[index] for index in set(found) if index is not None]
            if kind == "Parquet":
                batches = table.iter_batches(256, columns=names, use_threads=False)
            positions = columns.locate(names, str(file))
            # A ClassLabel is stored as its number, or as -1 where it is unknown.
            classes = {
                name: dict(enumerate(feature["names"]))
                for name, feature in features.items()
                if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
            }
            rows = (row for batch in batches for row in batch.select(names).to_pylist())
            for number, row in enumerate(rows, 1):
                values = [classes[n].get(row[n]) if n in classes else row[n] for n in names]
                yield pick(f"{file}, row {number}", positions, values)
    except arrow.ArrowException as error:
        raise UserError(f"{file} is not a whole {kind} file: {error}") from None
