"""Strategies that lay a model and its optimizer out over the ranks, behind one interface."""

import pkgutil
from typing import Any

from isotrain.sharding.base import Needs, Sharding

__all__ = ["Needs", "Sharding", "strategy"]


def strategy(name: str) -> Any:
    """Imported on demand, because FSDP alone takes a second."""
    return pkgutil.resolve_name(f"{__name__}.{name}:{name.capitalize()}")
