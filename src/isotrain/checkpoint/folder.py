"""A run's `checkpoints/` folder: what is added, what is kept, and which one to trust."""

import contextlib
import logging
import math
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch.distributed import ProcessGroup

from isotrain.errors import UserError
from isotrain.zero import store
from isotrain.zero.store.files import (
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
        self,
        run_dir: Path,
        keep: int,
        group: ProcessGroup | None = None,
        is_milestone: Callable[[int], object] = lambda step: False,
        background: bool = False,
    ) -> None:
        """In the `background`, a save is whole some time after `save`, and surely after `wait`."""
        if keep < 1:
            raise UserError(f"checkpoint.keep is {keep}, but must be at least 1.")
        self.run_dir, self.keep, self.group = run_dir, keep, group
        self.folder, self._is_milestone = run_dir / FOLDER, is_milestone
        self._ranks = store.Ranks(group, f"write to {self.folder}")
        self._passed_over: set[Path] = set()
        self._snapshot: Snapshot | None = {} if background else None
        self._under_way: store.Save | None = None
        self._ranks.first(self._clear_leftovers)
        # A disk that is not shared should fail now, and not after hours at the first save.
        with store.staging(self.folder / "probe", self._ranks):
            self._ranks.first(lambda: sync_folder(run_dir))

    @user_errors()
    def save(
        self, step: int, state: store.State, meta: dict[str, Any], val_loss: float | None
    ) -> None:
        """Add a checkpoint, then remove all but the newest `keep`, the best and the milestones.

        The best has the lowest `val_loss`, unless `meta` has a "monitor" with the "name" and "mode"
        of one of its "metrics".
        """
        record = {"step": step, "val_loss": val_loss, "run": meta}
        self.wait()
        # Mostly frozen, as with LoRA. Other checkpoints are better off standing alone.
        frozen_majority = (
            sum(-p.numel() if p.requires_grad else p.numel() for p in state.model.parameters()) > 0
        )
        self._under_way = store.Save(
            *(checkpoint_path(self.run_dir, step), state, record, self.group, self._snapshot),
            frozen=FROZEN if frozen_majority else None,
            then=lambda: self.prune(step),
        )
        if self._snapshot is None:
            self.wait()

    @user_errors()
    def wait(self) -> None:
        under_way, self._under_way = self._under_way, None
        if under_way:
            under_way.wait()

    def prune(self, step: int) -> None:
        """On rank 0, once the checkpoint of `step` is whole."""
        saved = _saved(self.run_dir)
        # A checkpoint ahead of the run was passed over as damaged. It must not take a whole one's
        # place among those kept, and goes once the run is beyond it.
        self._passed_over |= {path for at, path in saved.items() if at > step}
        self._passed_over.discard(saved[step])
        records = _records([path for path in saved.values() if path not in self._passed_over])
        kept = {*list(records)[: self.keep], *_best_first(records)[:1]}
        for at, path in saved.items():
            if at < step and path not in kept and not self._is_milestone(at):
                # Renamed first, so that a kill cannot leave half a checkpoint under its name.
                path.rename(path.with_name(path.name + REMOVED))
        self._clear_leftovers()

    def _clear_leftovers(self) -> None:
        for suffix in (store.PARTIAL, REMOVED):
            for path in self.folder.glob(f"step-*{suffix}"):
                shutil.rmtree(path, ignore_errors=True)
        if stored := set((self.folder / FROZEN).glob("*.safetensors")):
            with contextlib.suppress(Damaged):  # then it is unknown what that one needs
                used = {file for path in _saved(self.run_dir).values() for file in frozen_of(path)}
                for file in stored - used:
                    file.unlink()


def frozen_of(checkpoint: Path) -> list[Path]:
    """The files outside a checkpoint that it refers to."""
    names = read_manifest(checkpoint)["files"]
    return [checkpoint.parent / FROZEN / Path(name).name for name in names if "/" in name]


def checkpoint_path(run_dir: Path, step: int) -> Path:
    return run_dir / FOLDER / f"step-{step:08d}"


def _saved(run_dir: Path) -> dict[int, Path]:
    """The checkpoint folders by step, newest first, whole or not."""
    matches = (
        (re.fullmatch(r"step-(\d+)", path.name), path) for path in (run_dir / FOLDER).glob("step-*")
    )
    saved = {int(match[1]): path for match, path in matches if match and path.is_dir()}
    return dict(sorted(saved.items(), reverse=True))


def _records(paths: list[Path]) -> dict[Path, dict[str, Any]]:
    """Of each checkpoint that looks whole without being read through."""
    records = {}
    for path in paths:
        with contextlib.suppress(Damaged):
            records[path] = _record(path)
    return records


def _best_first(records: dict[Path, dict[str, Any]]) -> list[Path]:
    """By the monitor of the first, which is the newest. The earlier of equals is the better."""
    monitor = next((record["run"].get("monitor") for record in records.values()), None)
    name, mode = (monitor["name"], monitor["mode"]) if monitor else ("val/loss", "min")
    values = {path: _metrics(record).get(name) for path, record in reversed(records.items())}
    finite = {path: x for path, x in values.items() if x is not None and math.isfinite(x)}
    ranked = sorted(finite, key=finite.__getitem__, reverse=mode == "max")
    # The run's own verdict comes first: a branch's oldest checkpoint may have had other data.
    return sorted(
        ranked, key=lambda path: records[path]["step"] != (monitor or {}).get("best_step")
    )


def _metrics(record: dict[str, Any]) -> dict[str, Any]:
    return {"val/loss": record["val_loss"], **record["run"].get("metrics", {})}


def _record(checkpoint: Path) -> dict[str, Any]:
    reader = Reader(checkpoint)
    record = reader.manifest["meta"]
    if record.keys() != {"step", "val_loss", "run"}:
        raise UserError(f"{checkpoint} was not saved by a run. Start from it with init_from.")
    record["run"].pop("loop", None)  # it may be large, and only a resume needs it
    return decode(record, reader.whole)


@user_errors()
def read_meta(checkpoint: Path) -> dict[str, Any]:
    """What `Checkpoints.save` was given as `meta`, and the `step`."""
    record = _record(checkpoint)
    return {**record["run"], "step": record["step"]}


@user_errors()
def read_metrics(run_dir: Path) -> dict[int, dict[str, Any]]:
    """The evaluation that each checkpoint was saved with, oldest first."""
    records = _records(list(_saved(run_dir).values())).values()
    return {record["step"]: _metrics(record) for record in reversed(records)}


@user_errors()
def find_checkpoint(run_dir: Path) -> Path | None:
    """The newest whole checkpoint, or None if the run has saved none. Changes nothing."""
    for path in sorted((run_dir / FOLDER).glob(f"step-*{store.PARTIAL}")):
        log.warning("Passing over %s, a partial checkpoint whose save did not finish.", path)
    saved = list(_saved(run_dir).values())
    return _first_whole(saved, run_dir) if saved else None


def _first_whole(paths: list[Path], run_dir: Path) -> Path:
    faults: list[str] = []
    for path in paths:
        try:
            verify(path)
        except Damaged as error:
            faults.append(str(error))
        else:
            for fault in faults:
                log.warning("%s Passing over it for %s.", fault, path.name)
            return path
    advice = "Nothing was deleted. Restore one from a copy, or start again in another run_dir."
    raise UserError("\n".join([f"No checkpoint of {run_dir} is whole. {advice}", *faults]))


@user_errors()
def select_checkpoint(run_dir: Path, which: str | int) -> Path:
    """The whole checkpoint that is the "last", the "best", or at a given step."""
    if not (saved := _saved(run_dir)):
        raise UserError(f"{run_dir} has no checkpoint.")
    paths = list(saved.values())
    if which == "last":
        return _first_whole(paths, run_dir)
    if which == "best":
        records = _records(paths)
        # One whose manifest is damaged may have been the best, so it is tried, and named, first.
        if not (ranked := [path for path in paths if path not in records] + _best_first(records)):
            raise UserError(
                f"No checkpoint of {run_dir} has a validation loss, or whatever else "
                "checkpoint.monitor names. Choose 'last'."
            )
        return _first_whole(ranked, run_dir)
    if not str(which).isdecimal() or int(which) not in saved:
        choices = ", ".join(map(str, ["last", "best", *sorted(saved)]))
        raise UserError(f"{run_dir} has no checkpoint '{which}'. Choose from: {choices}.")
    verify(saved[int(which)])
    return saved[int(which)]
