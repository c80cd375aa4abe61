"""Write a checkpoint, at once or while training goes on.

Each rank writes its tensors and then a listing of them into a staging folder. Rank 0 reads the
listings, writes the manifest and renames the folder. So no listing travels between ranks, and a
thread can do all of it without a collective.
"""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from . import files
from .files import MANIFEST, Entry, StoreError
from .ranks import Ranks
from .share import Share, State, merge

PARTIAL = ".partial"  # marks a folder that is still being written
RANK_FILES = "rank-*.safetensors"
Snapshot = dict[str, Tensor]  # host copies by key, which the next save uses again


def save(
    folder: str | os.PathLike, state: State, meta: dict[str, Any], group: ProcessGroup | None = None
) -> None:
    """Write a checkpoint with rank 0's `meta`. It appears, or replaces an old one, atomically."""
    Save(folder, state, meta, group).wait()


class Save:
    """A checkpoint on its way to the disk. Every rank constructs it, and calls `wait`, together.

    With a `snapshot` to copy the tensors into, threads write them, and `state` may change at once.
    With a `frozen` folder beside the checkpoint, frozen weights go there, named by their hash, so
    that later checkpoints only refer to them. Rank 0 calls `then` once the checkpoint is whole.
    """

    def __init__(
        self,
        folder: str | os.PathLike,
        state: State,
        meta: dict[str, Any],
        group: ProcessGroup | None = None,
        snapshot: Snapshot | None = None,
        frozen: str | None = None,
        then: Callable[[], None] = lambda: None,
    ) -> None:
        target = Path(folder).resolve()
        self._ranks = ranks = Ranks(group, f"save the checkpoint {target}")
        suffix = ranks.first(lambda: _unused_suffix(target))
        self._given_up = threading.Event()

        def describe() -> Share:
            share = Share(state, meta, ranks.rank, ranks.size)
            if snapshot is not None:
                share.entries = _copied(share.entries, snapshot)
            return share

        def write() -> None:
            write_share(partial, share, ranks.rank, suffix, frozen)

        def finish() -> None:
            while snapshot is not None and len(list(partial.glob("*.listing"))) < ranks.size:
                if self._given_up.wait(0.05):
                    return
            commit(partial, target, ranks.size)
            then()

        with contextlib.ExitStack() as stack:
            partial = stack.enter_context(staging(target, ranks))
            share = ranks.local(describe)
            self._staging = stack.pop_all()
        self._write = write if snapshot is None else _in_thread(write)
        self._finish = finish if snapshot is None or ranks.rank else _in_thread(finish)

    def wait(self) -> None:
        with self._staging:
            try:
                self._ranks.each(self._write)
                self._ranks.first(self._finish)
            finally:
                self._given_up.set()


def _copied(entries: list[Entry], snapshot: Snapshot) -> list[Entry]:
    copies, on_gpu = [], False
    for entry in entries:
        live, copy = entry.fetch().detach(), snapshot.get(entry.key)
        if copy is None or (copy.shape, copy.dtype) != (live.shape, live.dtype):
            copy = torch.empty(live.shape, dtype=live.dtype, device="cpu", pin_memory=live.is_cuda)
        snapshot[entry.key] = copy.copy_(live, non_blocking=live.is_cuda)
        copies.append(replace(entry, fetch=copy.detach))
        on_gpu |= live.is_cuda
    if on_gpu:
        torch.cuda.current_stream().synchronize()
    return copies


def _in_thread(action: Callable[[], Any]) -> Callable[[], None]:
    """Start it, and return what waits for it. A pool's thread would keep a failed rank alive."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result


def write_share(
    partial: Path, share: Share, rank: int, suffix: str = ".safetensors", frozen: str | None = None
) -> None:
    apart = share.frozen if frozen else set()
    name = f"rank-{rank:05d}{suffix}"
    written, pieces = {}, {name: [piece for piece in share.pieces if piece[0] not in apart]}
    if entries := [entry for entry in share.entries if entry.key in apart]:
        record = files.measure(entries)
        shared = f"../{frozen}/{record['sha256']}.safetensors"
        if not files.is_intact(kept := Path(os.path.normpath(partial / shared)), record):
            files.write_tensors(partial / name, entries)
            kept.parent.mkdir(exist_ok=True)
            (partial / name).replace(kept)
            files.sync_folder(kept.parent)
        written[shared] = record
        pieces[shared] = [piece for piece in share.pieces if piece[0] in apart]
    else:
        pieces[name] = share.pieces
    own = [entry for entry in share.entries if entry.key not in apart]
    written[name] = files.write_tensors(partial / name, own)
    listing = {"files": written, "pieces": pieces, "states": share.states, "common": share.common}
    (unfinished := partial / f"{rank}.unfinished").write_text(json.dumps(listing))
    unfinished.rename(partial / f"{rank}.listing")


def commit(partial: Path, target: Path, world_size: int) -> None:
    parts = []
    for listing in (partial / f"{rank}.listing" for rank in range(world_size)):
        parts.append(json.loads(listing.read_text()))
        listing.unlink()
    manifest = parts[0]["common"]
    manifest["files"] = {name: record for part in parts for name, record in part["files"].items()}
    pieces: dict[str, list] = {}
    for name, listed in (item for part in parts for item in part["pieces"].items()):
        pieces.setdefault(name, []).extend(listed)  # two ranks' frozen shards may be equal
    manifest["tensors"] = merge(pieces, manifest["model"])
    if "optimizer" in manifest:
        states = {name: value for part in parts for name, value in part["states"].items()}
        manifest["optimizer"]["state"] = states
    files.write_manifest(partial, manifest)
    _put_in_place(partial, target, {name for name in manifest["files"] if "/" not in name})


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
        ranks.check_sees((partial / token).exists, f"what rank 0 writes to {folder.parent}")
        ranks.first((partial / token).unlink)
        yield partial
    except StoreError:
        # Only now are all ranks known to be here. After other errors, the next save cleans up.
        ranks.first(lambda: shutil.rmtree(partial, ignore_errors=True))
        raise
    ranks.first(lambda: shutil.rmtree(partial, ignore_errors=True))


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


def _put_in_place(partial: Path, target: Path, names: set[str]) -> None:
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
