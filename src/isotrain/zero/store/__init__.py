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

__all__ = ["MANIFEST", "PARTIAL", "RANK_FILES", "Ranks", "Reader", "Save", "Share", "State"]
__all__ += ["StoreError", "load", "merge", "save", "staging"]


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
    reader = open_together(source, ranks, verify)
    found = ranks.local(lambda: restore.match_weights(reader, state, prefer_average=False))
    ranks.each(lambda: restore.match_training(reader, state, regrouped))
    ranks.each(lambda: restore.restore_weights(reader, state, found))
    ranks.each(lambda: restore.restore_training(reader, state, skip_options, regrouped))
    return decode(reader.manifest["meta"], reader.whole)


def open_together(
    source: Path, ranks: Ranks, verify: bool, reader: Callable[[Path], Reader] = Reader
) -> Reader:
    if ranks.first(source.exists):
        ranks.check_sees(source.exists, str(source))
    if verify:
        ranks.each(lambda: files.verify(source, ranks.rank, ranks.size))
    return ranks.local(lambda: reader(source))
