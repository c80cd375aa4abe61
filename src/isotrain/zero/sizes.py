"""Byte counts as people write them."""

import re

from .errors import ZeroError

BINARY = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
DECIMAL = {"kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_UNITS = {unit.lower(): factor for unit, factor in (BINARY | DECIMAL).items()} | {"": 1}


def parse_size(size: int | str) -> int:
    """The bytes in `16MiB`, `1.5 GB` or a plain number."""
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]*)\s*", str(size).lower())
    if match and match[2] in _UNITS and (count := round(float(match[1]) * _UNITS[match[2]])):
        return count
    raise ZeroError(f"{size!r} is not a size. Give a positive number of bytes, or one like 16MiB.")


def format_size(size: float) -> str:
    unit = next((unit for unit in reversed(BINARY) if size >= BINARY[unit]), "B")
    return f"{size / BINARY[unit]:.1f}".removesuffix(".0") + f" {unit}"
