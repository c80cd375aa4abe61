"""metrics.jsonl: one JSON object per line, in which each step stands once per kind."""

import io
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from isotrain.files import writing

Row = dict[str, Any]


def read_rows(file: Path) -> list[Row]:
    return list(each_row(file))


def each_row(file: Path) -> Iterator[Row]:
    return (row for row, _ in _whole_lines(file))


def _whole_lines(file: Path) -> Iterator[tuple[Row, int]]:
    """Each row, and where it ends. A kill can tear the last line, which is left out."""
    with file.open("rb") if file.exists() else io.BytesIO() as lines:
        for line in lines:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(row, dict) and "step" in row:
                yield row, lines.tell()


class MetricsFile:
    def __init__(self, path: Path, done: int) -> None:
        """Keep the rows up to update `done` as they are; later ones will be made again."""
        kept = [(row, end) for row, end in _whole_lines(path) if row["step"] <= done]
        self.path, self.rows = path, [row for row, _ in kept]
        with writing(path):
            self._file = open(path, "ab", buffering=0)  # noqa: SIM115
            self._file.truncate(kept[-1][1] if kept else 0)

    def append(self, row: Row) -> None:
        # JSON has no NaN or infinity.
        self.rows.append({k: v if math.isfinite(v) else None for k, v in row.items()})
        line = json.dumps(self.rows[-1]).encode() + b"\n"
        with writing(self.path):
            while line:  # a disk that is filling up takes a part, then refuses
                line = line[self._file.write(line) :]

    def sync(self) -> None:
        with writing(self.path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
