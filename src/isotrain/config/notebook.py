"""Carry `_target_`s that a notebook or script defines, as `__main__.Net`, to other processes."""

import functools
import os
import pickle
import sys
from pathlib import Path
from typing import Any

from isotrain.config.schema import Config
from isotrain.errors import UserError

VARIABLE = "ISOTRAIN_DEFINITIONS"  # names the file, for a process and all that it starts


def targets_in(config: Config) -> set[str]:
    """The names in `__main__` that the config refers to."""

    def walk(node: Any) -> set[str]:
        if not isinstance(node, dict | list):
            return set()
        path = str(node.get("_target_")).split(".") if isinstance(node, dict) else []
        own = set(path[1:2]) if path[:1] == ["__main__"] else set()
        return own.union(*map(walk, node.values() if isinstance(node, dict) else node))

    return walk(config.plain())


def save(names: set[str], file: Path) -> None:
    """Write these definitions by value, with all that they use."""
    import cloudpickle

    main, classes = vars(sys.modules["__main__"]), {}

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type) and main.get(name := value.__name__) is value:
                classes[name] = value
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
            vars(sys.modules["__main__"]).update(unpickler.load() | unpickler.load())
