"""Strategies that lay a model and its optimizer out over the ranks, behind one interface."""

import importlib
from typing import Any

from isotrain.errors import UserError
from isotrain.sharding.base import Needs, Sharding

__all__ = ["Needs", "Sharding", "strategy"]


def strategy(name: str) -> Any:
    """The class `MyName` of my_name.py. Imported on demand, because FSDP alone takes a second."""
    module, kind = importlib.import_module(f"{__name__}.{name}"), name.title().replace("_", "")
    if not hasattr(module, kind):
        raise UserError(f"sharding={name} needs a class named {kind} in {module.__file__}.")
    return getattr(module, kind)
