"""A run's `checkpoints/` folder: what is added, what is kept, and which one to trust."""

import contextlib
import fcntl
import itertools
import logging
import math
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from torch.distributed import ProcessGroup

from isotrain.errors import UserError
from isotrain.zero import store
from isotrain.zero.store.files import (
    MANIFEST,
    Damaged,
    Reader,
    StoreError,
    read_manifest,
    sync_folder,
    verify,
)
from isotrain.zero.store.saving import Snapshot
from isotrain.zero.store.share import decode

log = logging.getLogger(__name__)

FOLDER = "checkpoints"
FROZEN = "frozen"  # holds the frozen weights that several checkpoints refer to
REMOVED = ".removed"  # marks a checkpoint whose deletion has begun


@contextlib.contextmanager
def user_errors() -> Iterator[None]:
    """The store knows nothing of this project, so its refusals are translated here."""
    try:
        yield
    except (StoreError, OSError) as error:
        raise UserError(str(error)) from error


class Checkpoints:
    """Saves a run's checkpoints. Every rank constructs it, and calls `save`, together."""

    @user_errors()
    def __init__(
        self, run_dir: Path, keep: int, group: ProcessGroup | None = None, background: bool = False
    ) -> None:
        """In the `background`, a save is whole some time after `save`, and surely after `wait`."""
        if keep < 1:
            raise UserError(f"checkpoint.keep is {keep}, but must be at least 1.")
        self.run_dir, self.keep, self.group = run_dir, keep, group
        self.folder = run_dir / FOLDER
        self._ranks = store.Ranks(group, f"write to {self.folder}")
        self._passed_over: set[Path] = set()
        self._frozen_files: dict[Path, list[Path] | None] = {}  # so each manifest is read once
        self._snapshot: Snapshot | None = {} if background else None
        self._under_way: store.Save | None = None
        self._ranks.first(self._clear_leftovers)
        # A disk that is not shared should fail now, and not after hours at the first save.
        with store.staging(self.folder / "probe", self._ranks):
            self._ranks.first(lambda: sync_folder(run_dir))

    @user_errors()
    def save(
        self, step: int, state: store.State, meta: dict[str, Any], staying: Collection[int] = ()
    ) -> None:
        """Add a checkpoint, then remove all but the newest `keep` and the steps in `staying`."""
        self.wait()
        path = checkpoint_path(self.run_dir, step)
        self._ranks.first(lambda: self._make_way(path))
        # Mostly frozen, as with LoRA. Other checkpoints are better off standing alone.
        frozen_majority = (
            sum(-p.numel() if p.requires_grad else p.numel() for p in state.model.parameters()) > 0
        )
        self._under_way = store.Save(
            *(path, state, {"step": step, "run": meta}, self.group, self._snapshot),
            frozen=FROZEN if frozen_majority else None,
            then=lambda: self.prune(step, staying),
        )
        if self._snapshot is None:
            self.wait()

    @user_errors()
    def wait(self) -> None:
        under_way, self._under_way = self._under_way, None
        if under_way:
            under_way.wait()

    def prune(self, step: int, staying: Collection[int]) -> None:
        """On rank 0, once the checkpoint of `step` is whole."""
        saved = saved_checkpoints(self.run_dir)
        # A checkpoint ahead of the run was passed over as damaged. It must not take a whole one's
        # place among those kept, and goes once the run is beyond it.
        self._passed_over |= {path for at, path in saved.items() if at > step}
        self._passed_over.discard(saved[step])
        trusted = (path for path in saved.values() if path not in self._passed_over)
        whole = (path for path in trusted if self._frozen_of(path) is not None)
        newest = set(itertools.islice(whole, self.keep))
        for at, path in saved.items():
            if at < step and path not in newest and at not in staying:
                _remove_unless_held(path)
        self._clear_leftovers()

    def _frozen_of(self, path: Path) -> list[Path] | None:
        """None for a damaged checkpoint."""
        if path not in self._frozen_files:
            try:
                self._frozen_files[path] = frozen_of(path)
            except Damaged:
                self._frozen_files[path] = None
        return self._frozen_files[path]

    def _make_way(self, path: Path) -> None:
        """A broken copy may have left anything there, which the store would not dare to replace."""
        if path.exists() and self._frozen_of(path) is None:
            shutil.rmtree(path)
        self._frozen_files.pop(path, None)

    def _clear_leftovers(self) -> None:
        for suffix in (store.PARTIAL, REMOVED):
            for path in self.folder.glob(f"step-*{suffix}"):
                shutil.rmtree(path, ignore_errors=True)
        if stored := set((self.folder / FROZEN).glob("*.safetensors")):
            used = list(map(self._frozen_of, saved_checkpoints(self.run_dir).values()))
            if None not in used:  # it is unknown what a damaged one needs
                for file in stored.difference(*filter(None, used)):
                    file.unlink()


def _remove_unless_held(path: Path) -> None:
    """One that a command is reading goes at a later save."""
    with contextlib.ExitStack() as stack:
        try:
            manifest = stack.enter_context((path / MANIFEST).open("r+b"))
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:  # it has no manifest, or a read-only one
            pass
        # Renamed first, so that a kill cannot leave half a checkpoint under its name.
        path.rename(path.with_name(path.name + REMOVED))


def frozen_of(checkpoint: Path) -> list[Path]:
    """The files outside a checkpoint that it refers to."""
    names = read_manifest(checkpoint)["files"]
    return [checkpoint.parent / FROZEN / Path(name).name for name in names if "/" in name]


def copy_for_branch(source: Path, run_dir: Path, with_best: bool) -> None:
    """Copy a checkpoint into another run, and perhaps the best before it, if that still exists."""
    best = read_meta(source).get("monitor", {}).get("best_step") if with_best else None
    with contextlib.ExitStack() as locks:
        paths = {source}
        with contextlib.suppress(UserError):
            if best is not None:
                paths.add(locks.enter_context(holding(source.parents[1], best)))
        for path in paths:
            shutil.copytree(path, run_dir / FOLDER / path.name, copy_function=shutil.copyfile)
        for file in {file for path in paths for file in frozen_of(path)}:
            (run_dir / FOLDER / FROZEN).mkdir(exist_ok=True)
            shutil.copyfile(file, run_dir / FOLDER / FROZEN / file.name)


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / FOLDER / f"step-{step:08d}"


def saved_checkpoints(run_dir: Path) -> dict[int, Path]:
    """The checkpoint folders by step, newest first, whole or not."""
    matches = (
        (re.fullmatch(r"step-(\d+)", path.name), path) for path in (run_dir / FOLDER).glob("step-*")
    )
    saved = {int(match[1]): path for match, path in matches if match and path.is_dir()}
    return dict(sorted(saved.items(), reverse=True))


@user_errors()
def read_meta(checkpoint: Path) -> dict[str, Any]:
    """What `Checkpoints.save` was given as `meta`, and the `step`."""
    reader = Reader(checkpoint)
    record = reader.manifest["meta"]
    if record.keys() - {"val_loss"} != {"step", "run"}:
        raise UserError(f"{checkpoint} was not saved by a run. Start from it with init_from.")
    record["run"].pop("loop", None)  # it may be large, and only a resume needs it
    record = decode(record, reader.whole)
    meta = {**record["run"], "step": record["step"]}
    if record.get("val_loss") is not None:  # the earliest checkpoints have no other metric
        meta.setdefault("metrics", {"val/loss": record["val_loss"]})
    return meta


def _metas(run_dir: Path) -> Iterator[dict[str, Any]]:
    """Newest first, of each checkpoint that looks whole without being read through."""
    for path in saved_checkpoints(run_dir).values():
        try:
            read_manifest(path)
        except Damaged:
            continue
        yield read_meta(path)


@user_errors()
def read_metrics(run_dir: Path) -> dict[int, dict[str, Any]]:
    """The evaluation that each checkpoint was saved with, oldest first."""
    return {meta["step"]: meta.get("metrics", {}) for meta in reversed(list(_metas(run_dir)))}


def _best_step(run_dir: Path) -> int | None:
    """The monitor chooses it, and each checkpoint holds its choice so far."""
    if monitor := next(_metas(run_dir), {}).get("monitor"):
        return monitor["best_step"]
    losses = {step: row.get("val/loss", math.nan) for step, row in read_metrics(run_dir).items()}
    return min(
        (s for s in losses if math.isfinite(losses[s])), key=losses.__getitem__, default=None
    )


@user_errors()
def find_checkpoint(run_dir: Path) -> Path | None:
    """The newest whole checkpoint, or None if the run has saved none. Changes nothing."""
    for path in sorted((run_dir / FOLDER).glob(f"step-*{store.PARTIAL}")):
        log.info("Passing over %s, a partial checkpoint whose save did not finish.", path)
    return select_checkpoint(run_dir, "last") if saved_checkpoints(run_dir) else None


def select_checkpoint(run_dir: Path, which: str | int) -> Path:
    """The whole checkpoint that is the "last", the "best", or at a given step."""
    with holding(run_dir, which) as path:
        return path


@contextlib.contextmanager
def holding(run_dir: Path, which: str | int) -> Iterator[Path]:
    """Like `select_checkpoint`, and until the block ends a live run does not remove it."""
    with contextlib.ExitStack() as locks:
        while True:
            before = saved_checkpoints(run_dir)
            try:
                path = _first_whole(run_dir, which, locks)
                break
            except UserError:
                if saved_checkpoints(run_dir) == before:  # else the run has saved meanwhile
                    raise
        yield path


@user_errors()
def _first_whole(run_dir: Path, which: str | int, locks: contextlib.ExitStack) -> Path:
    faults: list[str] = []
    for path in _candidates(run_dir, which):
        # With no manifest it is damaged, and on a disk without locks no run is going.
        with contextlib.suppress(OSError):
            fcntl.flock(locks.enter_context((path / MANIFEST).open("rb")), fcntl.LOCK_SH)
        try:
            verify(path)
        except Damaged as error:
            faults.append(str(error))
        else:
            for fault in faults:
                log.warning("%s Passing over it for %s.", fault, path.name)
            return path
    if which != "last":
        raise UserError(faults[0])
    advice = "Nothing was deleted. Restore one from a copy, or start again in another run_dir."
    raise UserError("\n".join([f"No checkpoint of {run_dir} is whole. {advice}", *faults]))


def _candidates(run_dir: Path, which: str | int) -> list[Path]:
    if not (saved := saved_checkpoints(run_dir)):
        raise UserError(f"{run_dir} has no checkpoint.")
    if which == "last":
        return list(saved.values())
    if which == "best":
        if (best := _best_step(run_dir)) is None:
            raise UserError(
                f"No checkpoint of {run_dir} has a validation loss, or whatever else "
                "checkpoint.monitor names. Choose 'last'."
            )
        if best not in saved:
            raise UserError(
                f"The best update of {run_dir} is {best}, of which it has no checkpoint. If it is "
                "a branch, look in its parent."
            )
        return [saved[best]]
    if not str(which).isdecimal() or int(which) not in saved:
        choices = ", ".join(map(str, ["last", "best", *sorted(saved)]))
        raise UserError(f"{run_dir} has no checkpoint '{which}'. Choose from: {choices}.")
    return [saved[int(which)]]
