"""Tables on the terminal."""

import sys
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def wide_console() -> Console:
    return Console(width=None if sys.stdout.isatty() else 200)


def shown(value: Any, none: str = "") -> str:
    return none if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def table_of(columns: Iterable[Any], rows: Iterable[Iterable[Any]]) -> Table:
    heads = (Column(Text(str(column)), overflow="fold") for column in columns)
    table = Table(*heads, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(Text(shown(value)) for value in row))
    return table
