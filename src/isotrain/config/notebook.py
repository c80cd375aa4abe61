"""Carry `_target_`s that a notebook or script defines, as `__main__.Net`, to other processes."""

import functools
import os
import pickle
import re
import sys
from pathlib import Path
from typing import Any

from isotrain.config.schema import Config
from isotrain.errors import UserError

VARIABLE = "ISOTRAIN_DEFINITIONS"  # names the file, for a process and all that it starts


def targets_in(config: Config) -> set[str]:
    """The names in `__main__` that the config refers to."""
    return set(re.findall(r"""['"]__main__\.(\w+)""", repr(config.plain())))


def save(names: set[str], file: Path) -> None:
    """Write these definitions by value, with all that they use."""
    import cloudpickle

    main, classes = vars(sys.modules["__main__"]), {}

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type) and main.get(name := value.__name__) is value:
                classes[name] = value
            # The first would be pickled by its name, and the second with a lock.
            if type(value) is type(restore) and value.__module__ == "__main__":
                return _cached, (value.__wrapped__, value.cache_parameters())
            if type(value) is functools.cached_property:
                return functools.cached_property, (value.func,), {"attrname": value.attrname}
            return super().reducer_override(value)

    with file.open("wb") as stream:
        pickler = Pickler(stream)
        try:
            pickler.dump({name: main[name] for name in names if name in main})
            # Instances, such as batches from a loader, are pickled by the name of their class.
            pickler.dump(dict(classes))
        except Exception as error:
            raise UserError(
                f"{', '.join(sorted(names))} cannot be sent to the run's processes: {error}. "
                "Create that object in the constructor, or move the definition to a .py file."
            ) from None


@functools.cache
def restore() -> None:
    """Define in this process's `__main__` what `save` wrote, if anything."""
    if file := os.environ.get(VARIABLE):
        with open(file, "rb") as stream:
            unpickler = pickle.Unpickler(stream)
            try:
                vars(sys.modules["__main__"]).update(unpickler.load() | unpickler.load())
            except (AttributeError, ImportError) as error:
                raise UserError(
                    f"What `__main__` defines cannot be rebuilt in the run's process: {error}. "
                    "Move it to a .py file."
                ) from None


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)
