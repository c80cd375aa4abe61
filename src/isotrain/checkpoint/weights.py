"""From a checkpoint back into a run, or out into one file."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Collection
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from isotrain.checkpoint import pickled
from isotrain.checkpoint.folder import find_checkpoint, user_errors
from isotrain.errors import UserError
from isotrain.files import replacing
from isotrain.zero import Shard, store
from isotrain.zero.store.files import MANIFEST, Entry, Reader, write_tensors
from isotrain.zero.store.hidden import inner_optimizers
from isotrain.zero.store.restore import match_weights, restore_weights, weight_keys
from isotrain.zero.store.share import DTYPE_CODES

log = logging.getLogger(__name__)

# The schedule sets these. It is replayed on resume, and may differ because the run was lengthened.
SCHEDULED = ("lr", "initial_lr", "min_lr", "max_lr", "betas", "momentum", "weight_decay")


@user_errors()
def load(
    checkpoint: Path,
    state: store.State,
    group: ProcessGroup | None = None,
    skip_options: Collection[str] = (),
) -> None:
    """On every rank: restore a checkpoint that `find_checkpoint` has verified.

    `skip_options` are the optimizer's settings that a branch has changed. With any, all settings
    and the groups themselves stay as they were built.
    """
    skipped = {*SCHEDULED, *skip_options}
    if skip_options and state.optimizer:
        for optimizer in (state.optimizer, *inner_optimizers(state.optimizer).values()):
            skipped |= {"kind", "phases", *inspect.signature(type(optimizer)).parameters}
    regrouped = bool(skip_options)
    store.load(checkpoint, state, group, verify=False, skip_options=skipped, regrouped=regrouped)


@user_errors()
def has_average(checkpoint: Path) -> bool:
    return any(key.startswith("average/") for key in Reader(checkpoint).tensors)


@user_errors()
def find_weights(source: Path) -> Path:
    """The checkpoint or file of weights that a run, a checkpoint folder or a file stands for."""
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    if source.is_file() or (source / MANIFEST).exists() or any(source.glob(store.RANK_FILES)):
        found = source
    else:
        found = find_checkpoint(source) or source / "model.safetensors"
    if not found.exists():
        raise UserError(f"{source} holds neither a checkpoint nor model.safetensors.")
    _open(found)  # refuses what is plainly damaged, or holds no weights
    return found


def _open(source: Path) -> Reader:
    return pickled.PickledReader(source) if pickled.is_pickled(source) else Reader(source)


@user_errors()
def load_weights(
    source: Path,
    state: store.State,
    group: ProcessGroup | None = None,
    adapt: Callable[[Reader, store.State], Collection[str]] = lambda reader, state: (),
) -> None:
    """On every rank: take the weights and buffers from what `find_weights` found.

    `adapt` may change the reader's table of weights, and returns the names that stay as they are.
    """
    ranks = store.Ranks(group, f"load the weights in {source}")
    reader = store.open_together(source, ranks, source.is_dir(), _open)
    found = ranks.local(lambda: match_weights(reader, state, True, adapt(reader, state)))
    everything = store.State(state.model, None, state.shards + state.averages)
    ranks.each(lambda: restore_weights(reader, everything, found))


@user_errors()
def load_plain(source: Path, model: nn.Module) -> None:
    """Fill an unsharded model from a checkpoint or a file, in this process alone."""
    state, reader = plain_state(model), Reader(source)
    restore_weights(reader, state, match_weights(reader, state, prefer_average=True))


def plain_state(model: nn.Module, optimizer: Optimizer | None = None) -> store.State:
    named = model.named_parameters()
    shards = [Shard(name, tuple(p.shape), 0, p, replicated=True) for name, p in named]
    return store.State(model, optimizer, shards)


def is_interim(file: Path) -> bool:
    with (
        contextlib.suppress(SafetensorError, OSError),
        safe_open(file, "pt", backend="pread") as opened,
    ):
        return "interim" in (opened.metadata() or {})
    return False


@user_errors()
def export(
    checkpoint: Path,
    file: Path,
    prefer_average: bool = True,
    interim: bool = False,
    dtype: torch.dtype | None = None,
) -> str:
    """Write the `state_dict` as one safetensors file, a tensor at a time. Returns its SHA-256.

    An `interim` file is marked as not holding a run's final weights, so it may be replaced.
    With a `dtype`, floating-point tensors are cast to it.
    """
    if checkpoint.resolve() in file.resolve().parents:
        raise UserError(f"{file} lies inside the checkpoint. Export to another place.")
    reader = Reader(checkpoint)
    keys = weight_keys(reader, prefer_average)
    if left_out := reader.manifest["model"].keys() - keys.keys():
        names = ", ".join(sorted(left_out))
        log.warning(f"safetensors holds only tensors, so only the checkpoint has {names}.")

    def entry(name: str, key: str) -> Entry:
        cast = dtype if dtype and reader.dtype(key).is_floating_point else reader.dtype(key)
        shape = reader.tensors[key]["shape"]
        return Entry(name, DTYPE_CODES[cast], shape, lambda: reader.whole(key).to(cast))

    entries = [entry(name, key) for name, key in keys.items()]
    with replacing(file) as draft:
        written = write_tensors(draft, entries, {"interim": "true"} if interim else None)
    return written["sha256"]
