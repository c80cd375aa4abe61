"""Save sharded state by parameter name, and load it into any other cut.

Every function here is collective. Each step ends in an exchange of outcomes, so a failure on one
rank is the same `StoreError` on all, and none is left waiting.
"""

import contextlib
import errno
import itertools
import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed import ProcessGroup

from . import files, restore
from .files import MANIFEST, Reader, StoreError
from .share import Share, State, decode, merge

T = TypeVar("T")
PARTIAL = ".partial"  # marks a folder that is still being written
RANK_FILES = "rank-*.safetensors"


class Ranks:
    """The processes that do a task together: a group, the default group, or this one alone."""

    def __init__(self, group: ProcessGroup | None, task: str) -> None:
        self.group, self.task = group, task
        self.rank = dist.get_rank(group) if dist.is_initialized() else 0
        self.size = dist.get_world_size(group) if dist.is_initialized() else 1

    def each(self, action: Callable[[], T]) -> list[T]:
        """Run an action on every rank, and list the results or raise the first error."""
        result = cause = message = None
        try:
            result = action()
        except StoreError as error:
            message = str(error)
        except Exception as error:
            cause, message = error, self._explain(error)
        outcomes: list[Any] = [(result, message)] * self.size
        if self.size > 1:
            dist.all_gather_object(outcomes, (result, message), self.group)
        for _, message in outcomes:
            if message:
                raise StoreError(message) from cause
        return [result for result, _ in outcomes]

    def first(self, action: Callable[[], Any]) -> Any:
        """Run an action on rank 0, and give every rank its result or its error."""
        return self.each(action if self.rank == 0 else lambda: None)[0]

    def _explain(self, error: Exception) -> str:
        who = f"Rank {self.rank} could not" if self.size > 1 else "Could not"
        if not isinstance(error, OSError):
            return f"{who} {self.task}: {type(error).__name__}: {error}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return (
                f"{who} {self.task}: the disk is full ({error.strerror}). "
                "Earlier checkpoints are intact; free some space and resume."
            )
        return f"{who} {self.task}: {error}"


@contextlib.contextmanager
def staging(folder: Path, ranks: Ranks) -> Iterator[Path]:
    """An empty folder beside `folder` that every rank is known to see. It is gone afterwards."""
    partial = folder.with_name(folder.name + PARTIAL)

    def create() -> str:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        # A fresh name, because another disk may hold an old folder of the same name.
        token = secrets.token_hex(8)
        (partial / token).touch()
        return token

    try:
        token = ranks.first(create)
        if not all(seen := ranks.each((partial / token).exists)):
            raise StoreError(
                f"Rank {seen.index(False)} does not see what rank 0 writes to {folder.parent}. "
                "Checkpoints need a disk that all ranks share, under the same path."
            )
        ranks.first((partial / token).unlink)
        yield partial
    except StoreError:
        # Only now are all ranks known to be here. After other errors, the next save cleans up.
        ranks.first(lambda: shutil.rmtree(partial, ignore_errors=True))
        raise
    ranks.first(lambda: shutil.rmtree(partial, ignore_errors=True))


def save(
    folder: str | os.PathLike, state: State, meta: dict[str, Any], group: ProcessGroup | None = None
) -> None:
    """Write a checkpoint with rank 0's `meta`. It appears, or replaces an old one, atomically."""
    target = Path(folder).resolve()
    ranks = Ranks(group, f"save the checkpoint {target}")
    suffix = ranks.first(lambda: _unused_suffix(target))
    names = [f"rank-{rank:05d}{suffix}" for rank in range(ranks.size)]

    def write() -> dict[str, Any]:
        share = Share(state, meta, ranks.rank, ranks.size)
        file = files.write_tensors(partial / names[ranks.rank], share.entries)
        return {
            "file": file,
            "pieces": share.pieces,
            "states": share.states,
            "common": share.common,
        }

    def finish() -> None:
        manifest = parts[0]["common"]
        by_file = dict(zip(names, parts, strict=True))
        manifest["files"] = {name: part["file"] for name, part in by_file.items()}
        pieces = {name: part["pieces"] for name, part in by_file.items()}
        manifest["tensors"] = merge(pieces, manifest["model"])
        if "optimizer" in manifest:
            states = {name: value for part in parts for name, value in part["states"].items()}
            manifest["optimizer"]["state"] = states
        files.write_manifest(partial, manifest)
        _commit(partial, target, names)

    with staging(target, ranks) as partial:
        parts = ranks.each(write)
        ranks.first(finish)


def _unused_suffix(target: Path) -> str:
    """An ending for the ranks' files that spares those of a checkpoint being replaced."""
    if target.exists() and any(target.iterdir()):
        manifest = (target / MANIFEST).read_bytes() if (target / MANIFEST).exists() else b""
        if b'"format_version"' not in manifest and not any(target.glob(RANK_FILES)):
            raise StoreError(f"{target} holds files that are no checkpoint. Name another folder.")
        with contextlib.suppress(files.Damaged):
            files.read_manifest(target)  # refuses to replace a newer format
    numbered = (f".{number}.safetensors" for number in itertools.count(1))
    suffixes = itertools.chain([".safetensors"], numbered)
    return next(suffix for suffix in suffixes if not any(target.glob(f"rank-?????{suffix}")))


def _commit(partial: Path, target: Path, names: list[str]) -> None:
    files.sync_folder(partial)
    if not target.exists():
        partial.rename(target)
        files.sync_folder(target.parent)
        return
    # No rename replaces a folder, so the new files join the old and the manifest switches over.
    for name in names:
        (partial / name).rename(target / name)
    files.sync_folder(target)
    (partial / MANIFEST).replace(target / MANIFEST)
    files.sync_folder(target)
    for path in target.glob(RANK_FILES):
        if path.name not in names:
            path.unlink()


def load(
    folder: str | os.PathLike,
    state: State,
    group: ProcessGroup | None = None,
    *,
    verify: bool = True,
    skip_options: Collection[str] = (),
) -> dict[str, Any]:
    """Restore all of `state` in place, and return `meta`. A refusal changes nothing."""
    source = Path(folder)
    ranks = Ranks(group, f"load the checkpoint {source}")
    reader, found = _match(source, state, ranks, verify, prefer_average=False)
    ranks.each(lambda: restore.match_training(reader, state))
    ranks.each(lambda: restore.restore_weights(reader, state, found))
    ranks.each(lambda: restore.restore_training(reader, state, skip_options))
    return decode(reader.manifest["meta"], reader.whole)


def load_weights(
    source: Path, state: State, group: ProcessGroup | None = None, prefer_average: bool = True
) -> None:
    """Fill the shards, their averages and the buffers from a checkpoint or a safetensors file."""
    ranks = Ranks(group, f"load the weights in {source}")
    reader, found = _match(source, state, ranks, source.is_dir(), prefer_average)
    everything = State(state.model, None, state.shards + state.averages)
    ranks.each(lambda: restore.restore_weights(reader, everything, found))


def _match(
    source: Path, state: State, ranks: Ranks, verify: bool, prefer_average: bool
) -> tuple[Reader, dict[str, str]]:
    if len(set(seen := ranks.each(source.exists))) > 1:
        raise StoreError(
            f"Rank {seen.index(False)} does not see {source}. "
            "Checkpoints need a disk that all ranks share, under the same path."
        )
    opened = []  # stays on this rank, where a result would travel to all

    def match() -> None:
        if verify:
            files.verify(source, ranks.rank, ranks.size)
        reader = Reader(source)
        opened.append((reader, restore.match_weights(reader, state, prefer_average)))

    ranks.each(match)
    return opened[0]
