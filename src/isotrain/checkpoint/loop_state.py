"""`Trainer.state` on its way into a checkpoint and back. Nothing is pickled."""

import hashlib
import numbers
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isotrain.checkpoint.folder import user_errors
from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from isotrain.zero.store.files import Reader, raw_bytes
from isotrain.zero.store.share import decode
from isotrain.zero.torch_internals import tree_leaves, tree_map_only


def pack(values: dict[str, Any], ranks: Ranks) -> dict[str, Any]:
    """On every rank. Refuses what cannot be stored, or would come back as another rank's."""
    digests = ranks.gather({key: _digest(value) for key, value in values.items()})
    for key in dict.fromkeys(key for of_rank in digests for key in of_rank):
        if any(of_rank.get(key, "") is None for of_rank in digests):
            raise UserError(
                f"trainer.state[{key!r}] cannot be saved. Nothing is pickled, so use numbers, "
                "text, tensors, and lists, tuples and dicts of them."
            )
        if len({of_rank.get(key) for of_rank in digests}) > 1:
            raise UserError(
                f"trainer.state[{key!r}] differs between the ranks, so it would not survive a "
                "resume on another layout. Keep there only what all ranks agree on."
            )
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    return {"values": values, "on_host": [tensor.is_cpu for tensor in tensors]}


def _digest(value: Any) -> str | None:
    """None if the value cannot be stored."""
    digest = hashlib.sha256()
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            digest.update(raw_bytes(leaf))
        elif leaf is None or isinstance(leaf, numbers.Real | str):
            digest.update(repr(leaf).encode())
        else:
            return None
    return digest.hexdigest()


@user_errors()
def read(checkpoint: Path, device: torch.device) -> dict[str, Any]:
    """The tensors that were on a GPU go to `device`."""
    reader = Reader(checkpoint)
    if not (stored := decode(reader.manifest["meta"]["run"].get("loop"), reader.whole)):
        return {}
    on_host = iter(stored["on_host"])
    return tree_map_only(Tensor, lambda t: t if next(on_host) else t.to(device), stored["values"])
