"""Which files were read and what was held out while the data was built. A run stores both."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from isotrain.errors import UserError


@dataclass
class Origin:
    files: dict[str, str] = field(default_factory=dict)  # by path: what no fingerprint covers
    cuts: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the key of the data's node
    modified: float = 0.0  # when the newest of the user's files was written

    def stored(self) -> dict[str, Any]:
        """For data.json."""
        return {"files": self.files, "cuts": self.cuts}

    def changed_files(self, stored: dict[str, Any]) -> list[str]:
        """The stored run's files whose content is not here, under any name."""
        present = set(self.files.values())
        return [path for path, digest in stored.get("files", {}).items() if digest not in present]

    def check_unseen(self, stored: dict[str, Any]) -> None:
        """Refuse to hold out samples that the stored run may have trained on."""
        for key, cut in self.cuts.items():
            then = stored.get("cuts", {}).get(key, cut)
            (low, high), (then_low, then_high) = cut["held"], then["held"]
            if low == high:
                continue
            if then["method"] == "shuffled" and then["count"] != cut["count"]:
                why = "Its split is drawn anew whenever the number of samples changes"
                undo = "Use its data"
            elif cut["by_index"] and (then["count"] or 0) > cut["count"]:
                why = "Samples were removed, and this data is split by their indices"
                undo = "Use its data"
            elif then["method"] != cut["method"] or low < then_low or high > then_high:
                why = "It held out another part of the data"
                undo = f"Keep its {key}.val_fraction, folds and split_method"
            else:
                continue
            raise UserError(
                f"The branch would validate on samples that its parent trained on. {why}.\n"
                f"{undo}, or give data that it has not seen in {key}.val_path, or set "
                f"{key}.val_fraction=0. For unrelated data, start a new run with init_from."
            )


@dataclass
class Building:
    """One data node. Readers and splits report to it, however deep in a user's code they run."""

    key: str
    origin: Origin
    opened: dict[Path, None] = field(default_factory=dict)


_BUILDING: ContextVar[Building | None] = ContextVar("building", default=None)


@contextmanager
def building(key: str) -> Iterator[Building]:
    """The sources of a mixture share its `Origin`."""
    outer = _BUILDING.get()
    token = _BUILDING.set(node := Building(key, outer.origin if outer else Origin()))
    try:
        yield node
    finally:
        _BUILDING.reset(token)


def note_files(files: Iterable[Path]) -> None:
    if node := _BUILDING.get():
        node.opened |= dict.fromkeys(files)


def note_cut(method: str, count: int, held: tuple[float, float], by_index: bool) -> None:
    if node := _BUILDING.get():
        node.origin.cuts[node.key] = {
            "method": method,
            "count": count,
            "held": list(held),
            "by_index": by_index,
        }
