"""Texts, images and tables as files: media/NAME/step-N.txt, .png or .csv."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from isotrain.files import writing

_NUMBER = re.compile(r" *[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)? *")


def save_media(run_dir: Path, step: int, name: str, item: Any) -> Path:
    return write_media(run_dir / "media" / file_name(name) / f"step-{step:08d}", item)


def file_name(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name)[:100]


def write_media(stem: Path, item: Any) -> Path:
    """`item` is a `Media` of training/reports.py, and decides the suffix."""
    with writing(stem):
        stem.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(item, str):
            (file := stem.with_suffix(".txt")).write_text(item, "utf-8", "replace")
        elif isinstance(item, tuple):
            table = csv_text([item[0], *item[1]])
            (file := stem.with_suffix(".csv")).write_bytes(table.encode(errors="replace"))
        else:
            image = item if item.mode in ("L", "RGB", "RGBA") else item.convert("RGB")
            image.save(file := stem.with_suffix(".png"))
    return file


def with_class_names(item: Any, classes: list[str] | None) -> Any:
    """A matrix with a row and a column for each class, such as a confusion matrix, is labelled."""
    if not (classes and isinstance(item, tuple)):
        return item
    table: Any = item
    if table.columns != list(map(str, range(len(classes)))) or len(table.rows) != len(classes):
        return item
    rows = [[name, *row] for name, row in zip(classes, table.rows, strict=True)]
    return table._replace(columns=["class", *map(str, classes)], rows=rows)


def remove_media(run_dir: Path, first_step: int) -> None:
    """Those that a resumed run will make again."""
    for file in run_dir.glob("media/*/step-*.*"):
        if (step := file.stem.removeprefix("step-")).isdecimal() and int(step) >= first_step:
            file.unlink()


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula. A number, such as -1, is none."""
    is_formula = isinstance(value, str) and re.match(r"\s*[=+@-]|[\t\r]", value)
    return f"'{value}" if is_formula and not _NUMBER.fullmatch(value) else value
