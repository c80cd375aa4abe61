"""Which records are the same, whatever their file's format, the tokenizer and the length."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from isotrain.data.cache import cached, write_array
from isotrain.data.labels import tidy
from isotrain.data.readers.record import Columns, Record
from isotrain.data.readers.records import read_file


def record_key(record: Record) -> int:
    """A signed 64-bit hash of the values that are not blank. It decides the record's side.

    Changing it changes the split of every stored run.
    """
    values = [_canonical(record[column]) for column in record if not record.blank(column)]
    text = json.dumps(values, sort_keys=True, default=str)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)


def record_keys(
    files: list[Path], columns: Columns, encoding: str | None, delimiter: str | None
) -> np.ndarray:
    """The key of each record, for a split that is not tokenised until it is asked for."""

    def build(folder: Path) -> None:
        records = (r for file in files for r in read_file(file, columns, encoding, delimiter))
        write_array(folder / "keys", [np.fromiter(map(record_key, records), "<i8")], "<i8")

    key = ["record keys", columns.required, columns.optional, encoding, delimiter]
    return np.fromfile(cached(key, files, build, quiet=True)[0] / "keys", "<i8")


def _canonical(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("[{"):  # JSON in a table's cell
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, dict):  # Parquet gives every object the keys of all
        return {key: _canonical(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return list(map(_canonical, value))
    return tidy(json.dumps(value) if isinstance(value, bool) else str(value))
