"""From a checkpoint back into a run, or out into one file."""

import contextlib
import logging
from collections.abc import Collection
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from isotrain.checkpoint.folder import find_checkpoint, user_errors
from isotrain.errors import UserError
from isotrain.files import replacing
from isotrain.zero import Shard, store
from isotrain.zero.store.files import MANIFEST, Entry, Reader, write_tensors
from isotrain.zero.store.restore import match_weights, restore_weights, weight_keys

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
    """On every rank: restore a checkpoint that `find_checkpoint` has verified."""
    store.load(checkpoint, state, group, verify=False, skip_options=(*SCHEDULED, *skip_options))


@user_errors()
def has_average(checkpoint: Path) -> bool:
    return any(key.startswith("average/") for key in Reader(checkpoint).tensors)


@user_errors()
def find_weights(source: Path) -> Path:
    """The checkpoint or safetensors file that a run, a checkpoint folder or a file stands for."""
    if not source.exists():
        raise UserError(f"{source} does not exist.")
    if source.is_file() or (source / MANIFEST).exists() or any(source.glob(store.RANK_FILES)):
        found = source
    else:
        found = find_checkpoint(source) or source / "model.safetensors"
    if not found.exists():
        raise UserError(f"{source} holds neither a checkpoint nor model.safetensors.")
    Reader(found)  # refuses what is plainly damaged, or no safetensors file
    return found


@user_errors()
def load_weights(
    source: Path,
    state: store.State,
    prefer_average: bool = True,
    group: ProcessGroup | None = None,
    adapt: store.Adapt | None = None,
) -> None:
    """On every rank: take the weights and buffers, but no optimizer state, from `source`."""
    ranks = store.Ranks(group, f"open {source}")

    def find() -> Path:
        try:
            return find_weights(source)
        except UserError as error:
            raise store.StoreError(error) from None

    store.load_weights(ranks.first(find), state, group, prefer_average, adapt)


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
    with contextlib.suppress(SafetensorError, OSError), safe_open(file, "pt") as opened:
        return "interim" in (opened.metadata() or {})
    return False


@user_errors()
def export(checkpoint: Path, file: Path, prefer_average: bool = True, interim: bool = False) -> str:
    """Write the `state_dict` as one safetensors file, a tensor at a time. Returns its SHA-256.

    An `interim` file is marked as not holding a run's final weights, so it may be replaced.
    """
    if checkpoint.resolve() in file.resolve().parents:
        raise UserError(f"{file} lies inside the checkpoint. Export to another place.")
    reader = Reader(checkpoint)
    keys = weight_keys(reader, prefer_average)
    if left_out := reader.manifest["model"].keys() - keys.keys():
        log.warning("safetensors holds only tensors: left out %s.", ", ".join(sorted(left_out)))
    stored = reader.tensors
    entries = [
        Entry(name, stored[key]["dtype"], stored[key]["shape"], partial(reader.whole, key))
        for name, key in keys.items()
    ]
    with replacing(file) as draft:
        written = write_tensors(draft, entries, {"interim": "true"} if interim else None)
    return written["sha256"]
