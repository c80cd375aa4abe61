"""Load the ranks' state dicts of one chunk plan into the shards of another."""

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..chunk import Chunk, in_memory_order
from ..errors import ZeroError
from ..peers import Peers
from ..plan import ChunkPlan, ChunkSpec, Piece
from .shares import every_share


def layout_key(pieces: Iterable[tuple[str, int, int]]) -> str:
    """Of the name, offset and length of each shard."""
    return f"{zlib.crc32(repr(list(pieces)).encode()):08x}"


def layout_under(plan: ChunkPlan, rank: int, model: nn.Module) -> str:
    chunked, owned = {s.name for spec in plan.chunks for s in spec.slots}, _owned(plan, rank)
    return layout_key(
        (
            name,
            *((owned[name][1].offset, owned[name][1].numel) if name in owned else (0, p.numel())),
        )
        for name, p in model.named_parameters()
        if name in owned or name not in chunked
    )


def recut(
    share: dict[str, Any],
    old: ChunkPlan,
    chunks: list[Chunk],
    groups: list[list[str]],
    peers: Peers,
) -> dict[str, Any]:
    """All ranks call it. `groups` has the names of all parameters of each of the optimizer's."""
    mine = {shard.name: (c, shard) for c in chunks for _, shard in c.shards}
    stepped = [name for names in groups for name in names if name in mine]
    states: dict[str, dict] = {name: {} for name in stepped}
    # Written through views, so a copy of each master is cut like the master itself.
    masters = {c: c.master.clone() for c in chunks if c.master is not c.own}
    offload = any(chunk.offload for chunk in chunks)
    mastered = [s for s in old.chunks if s.trainable and (offload or s.master_dtype != s.dtype)]
    for rank, theirs in enumerate(every_share(share, peers)):
        owned = _owned(old, rank)
        names = [name for group in groups for name in group if name in owned]
        for index, state in theirs["state"].items():
            if isinstance(index, int) and names[index] in mine:
                spec, piece = owned[name := names[index]]
                _fill(states[name], state, mine[name][1], piece, spec)
        if len(theirs["masters"]) != len(mastered):
            raise ZeroError(
                "This state dict has other master weights. Build the optimizer with the offload, "
                "param_dtype and frozen parameters that it was saved with."
            )
        for spec, master in zip(mastered, theirs["masters"], strict=True):
            for piece in spec.pieces(rank):
                chunk, shard = mine.get(spec.slots[piece.slot].name, (None, None))
                if chunk in masters and shard is not None:
                    start = shard.values.storage_offset() - chunk.master.storage_offset()
                    target = masters[chunk][start : start + shard.values.numel()]
                    _copy(target, shard.offset, master[piece.start :][: piece.numel], piece.offset)
    numbers = {name: number for number, name in enumerate(stepped)}
    options = []
    for group, names in zip(share["param_groups"], groups, strict=True):
        kept = [name for name in names if name in mine]
        options.append(group | {"params": [numbers[name] for name in kept]})
        options[-1].pop("param_names", None)  # the optimizer keeps its own
    state = {key: value for key, value in share["state"].items() if not isinstance(key, int)}
    state |= {numbers[name]: values for name, values in states.items() if values}
    return share | {"state": state, "param_groups": options, "masters": list(masters.values())}


def _fill(state: dict, theirs: dict, shard: Any, piece: Piece, spec: ChunkSpec) -> None:
    whole = piece.numel == spec.slots[piece.slot].numel
    for key, value in theirs.items():
        per_element = isinstance(value, Tensor) and value.ndim and value.numel() == piece.numel
        if not per_element or (whole and shard.values.numel() == piece.numel):
            state[key] = value
            continue
        if key not in state:
            state[key] = torch.empty(shard.values.shape, dtype=value.dtype, device="cpu")
        _copy(in_memory_order(state[key]), shard.offset, value.flatten(), piece.offset)


def _copy(target: Tensor, offset: int, source: Tensor, source_offset: int) -> None:
    """The overlap of two flat parts of one parameter."""
    low, high = max(offset, source_offset), min(offset + len(target), source_offset + len(source))
    if low < high:
        target[low - offset : high - offset] = source[low - source_offset : high - source_offset]


def _owned(plan: ChunkPlan, rank: int) -> dict[str, tuple[ChunkSpec, Piece]]:
    return {s.slots[piece.slot].name: (s, piece) for s in plan.chunks for piece in s.pieces(rank)}
