"""Save sharded state by parameter name, and load it into any other cut.

Every function here is collective. Each step ends in an exchange of outcomes, so a failure on one
rank is the same `StoreError` on all, and none is left waiting.
"""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from torch.distributed import ProcessGroup

from . import files, restore
from .files import MANIFEST, Reader, StoreError
from .ranks import Ranks
from .saving import PARTIAL, RANK_FILES, Save, save, staging
from .share import Share, State, decode, merge

__all__ = ["MANIFEST", "PARTIAL", "RANK_FILES", "Ranks", "Save", "Share", "State", "StoreError"]
__all__ += ["load", "load_weights", "merge", "save", "staging"]

# May change the reader's table of weights, and returns the names that are to stay as they are.
Adapt = Callable[[Reader, State], Collection[str]]


def load(
    folder: str | os.PathLike,
    state: State,
    group: ProcessGroup | None = None,
    *,
    verify: bool = True,
    skip_options: Collection[str] = (),
    regrouped: bool = False,
) -> dict[str, Any]:
    """Restore all of `state` in place, and return `meta`. A refusal changes nothing.

    With `regrouped`, a new optimizer may have other groups and parameters than the stored one.
    """
    source = Path(folder)
    ranks = Ranks(group, f"load the checkpoint {source}")
    reader, found = _match(source, state, ranks, verify, prefer_average=False)
    ranks.each(lambda: restore.match_training(reader, state, regrouped))
    ranks.each(lambda: restore.restore_weights(reader, state, found))
    ranks.each(lambda: restore.restore_training(reader, state, skip_options, regrouped))
    return decode(reader.manifest["meta"], reader.whole)


def load_weights(
    source: Path,
    state: State,
    group: ProcessGroup | None = None,
    prefer_average: bool = True,
    adapt: Adapt | None = None,
    open_reader: Callable[[Path], Reader] = Reader,
) -> None:
    """Fill the shards, their averages and the buffers from a checkpoint or a safetensors file."""
    ranks = Ranks(group, f"load the weights in {source}")
    reader, found = _match(
        source, state, ranks, source.is_dir(), prefer_average, adapt, open_reader
    )
    everything = State(state.model, None, state.shards + state.averages)
    ranks.each(lambda: restore.restore_weights(reader, everything, found))


def _match(
    source: Path,
    state: State,
    ranks: Ranks,
    verify: bool,
    prefer_average: bool,
    adapt: Adapt | None = None,
    open_reader: Callable[[Path], Reader] = Reader,
) -> tuple[Reader, dict[str, str]]:
    if ranks.first(source.exists):
        ranks.check_sees(source.exists, str(source))
    opened = []  # stays on this rank, where a result would travel to all

    def match() -> None:
        if verify:
            files.verify(source, ranks.rank, ranks.size)
        reader = open_reader(source)
        fresh = adapt(reader, state) if adapt else ()
        opened.append((reader, restore.match_weights(reader, state, prefer_average, fresh)))

    ranks.each(match)
    return opened[0]
