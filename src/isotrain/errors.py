"""Mistakes that the user can mend. They are shown in a few lines, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class UserError(Exception):
    """Says what is wrong, where, and what to do."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """A sentence that names the nearest valid spelling, or the choices if none is near."""
    choices = sorted(valid)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else ""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say in one line how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise UserError(
            f"This needs {error.name}. In the checkout, run: "
            f"pip install -c constraints.txt -e '.[{extra}]' (elsewhere: pip install {error.name})"
        ) from None
