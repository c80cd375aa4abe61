"""Pack a model's parameters into chunks, and choose the chunk size."""

import heapq
import itertools
import math
import time
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .blocks import BlockNames, find_blocks, parameter_homes
from .errors import ZeroError
from .plan import EXACT_UNIT, ChunkPlan, ChunkSpec, Slot
from .sizes import format_size, parse_size


class Backend(NamedTuple):
    collective_bytes: int  # the buffer memory that is worth spending to save one collective
    alone_bytes: float  # from this size on, sending a tensor as it is beats copying it into a pack
    alignment: int  # of slots and ranges, in bytes; 0 where ranges may be unequal


BACKENDS = {
    "gloo": Backend(collective_bytes=2**18, alone_bytes=2**20, alignment=0),
    "nccl": Backend(collective_bytes=2**21, alone_bytes=math.inf, alignment=16),
}
# A collective on GPUs takes a latency, which grows with each rank of its ring, plus its bytes over
# the bandwidth. These are typical figures for a cluster, in seconds and bytes a second.
LATENCY, LATENCY_PER_RANK, BANDWIDTH = 20e-6, 5e-6, 100e9
# Gathering costs a fixed price for each block in each pass, which adds up where many are small.
SMALL_BLOCK_BYTES, MANY_SMALL_BLOCKS, MOST_WHOLE_BYTES = 2**18, 32, 2**24
VERSION = 3  # of the rules. 2 added NCCL's prices and small blocks, and 3 `_given_whole`.


class Kind(NamedTuple):
    """What the parameters of one chunk have in common."""

    dtype: torch.dtype
    block: str | None
    trainable: bool
    whole: bool


class Entry(NamedTuple):
    name: str
    parameter: Tensor
    kind: Kind
    nbytes: int


def search_chunks(
    model: nn.Module,
    world_size: int,
    *,
    stage: int = 2,
    chunk_size: int | str = "auto",
    whole_tensors: bool = False,
    blocks: BlockNames = None,
    params: Iterable[Tensor] | None = None,
    exclude: Iterable[str | Tensor] = (),
    min_size: int | str = "1MiB",
    max_size: int | str = "256MiB",
    param_dtype: torch.dtype | None = None,
    backend: str | None = None,
    exact: bool = False,
    version: int = VERSION,
) -> ChunkPlan:
    """Plan the chunks of a model, real or meta, without a process group.

    `params` are those that the optimizer holds (default: all that require a gradient), and
    `exclude` lists parameters, or name patterns, to leave out. `auto` tries doubling sizes from
    `min_size` to `max_size`. `backend` defaults to nccl for a model on a GPU, else gloo. With
    `exact`, tensors start and are cut at multiples of `EXACT_UNIT` elements. An earlier
    `version` gives the chunks that its state dicts were cut by.
    """
    began = time.perf_counter()
    if stage not in (1, 2, 3):
        raise ZeroError(f"There is no ZeRO stage {stage!r}. Choose 1, 2 or 3.")
    if world_size < 1:
        raise ZeroError(f"world_size must be at least 1, not {world_size}.")
    backend = backend or ("nccl" if any(p.is_cuda for p in model.parameters()) else "gloo")
    if backend not in BACKENDS:
        raise ZeroError(f"There is no chunk rule for the backend {backend!r}. Choose gloo or nccl.")
    rule = BACKENDS[backend]

    homes = parameter_homes(model, find_blocks(model, blocks)) if stage == 3 else {}
    stepped = {id(p) for p in params} if params is not None else None
    left_out = _excluded(model, exclude)

    def is_held(p: Tensor) -> bool:
        return p.requires_grad if stepped is None else id(p) in stepped

    entries = []
    for name, p in model.named_parameters():
        held = is_held(p)
        # Frozen weights are worth chunking only where they can be freed.
        if id(p) not in left_out and (held or (homes.get(id(p)) and not p.requires_grad)):
            dtype = param_dtype if param_dtype and p.dtype == torch.float32 else p.dtype
            uncut = (whole_tensors and held) or not p.is_contiguous()
            kind = Kind(dtype, homes.get(id(p)), p.requires_grad, uncut)
            entries.append(Entry(name, p, kind, p.numel() * dtype.itemsize))

    most = SMALL_BLOCK_BYTES if chunk_size == "auto" else parse_size(chunk_size)
    small = _small_blocks(entries, min(most, SMALL_BLOCK_BYTES)) if version > 1 else set()
    entries = [
        entry._replace(kind=entry.kind._replace(block=None)) if entry.kind.block in small else entry
        for entry in entries
        if entry.kind.block not in small or is_held(entry.parameter)
    ]
    whole = _given_whole(entries, world_size, rule) if version > 2 else set()
    entries = [
        e._replace(kind=e.kind._replace(whole=True)) if e.name in whole else e for e in entries
    ]
    if chunk_size == "auto":
        sizes = _candidates(parse_size(min_size), parse_size(max_size))
        cost = _seconds if backend == "nccl" and world_size > 1 and version > 1 else _cost
        size = min(sizes, key=lambda size: cost(entries, size, world_size, rule))
    else:
        size = parse_size(chunk_size)
    owners = _balance([entry for entry in entries if entry.kind.whole], world_size)
    packs = enumerate(_pack(entries, size, rule))
    chunks = tuple(_lay_out(i, pack, owners, world_size, rule, exact) for i, pack in packs)
    seconds = time.perf_counter() - began
    return ChunkPlan(chunks, size, world_size, stage, backend, seconds, len(small))


def _small_blocks(entries: list[Entry], below: int) -> set[str | None]:
    """The blocks that stay whole, as parameters outside blocks do."""
    sizes: Counter[str | None] = Counter()
    for entry in entries:
        sizes[entry.kind.block] += entry.nbytes
    small = sorted((b for b in sizes if b is not None and sizes[b] < below), key=sizes.__getitem__)
    if len(small) <= MANY_SMALL_BLOCKS:
        return set()
    totals = itertools.accumulate(sizes[block] for block in small)
    return {block for block, total in zip(small, totals, strict=True) if total <= MOST_WHOLE_BYTES}


def _given_whole(entries: list[Entry], world_size: int, rule: Backend) -> set[str]:
    """Tensors that travel alone, and that ranks can own in turn without losing their balance.

    One owner takes fewer messages than a range on each rank, and at stage 3 it gathers with no
    copy. But it receives all the others' gradients at once, so the tensor must be a small part of
    its share.
    """
    share = sum(entry.nbytes for entry in entries) / world_size
    most = share / max(8, 2 * (world_size - 1))
    alike: dict[tuple[int, bool], list[str]] = {}
    for name, _, kind, nbytes in entries:
        if not kind.whole and rule.alone_bytes <= nbytes <= most:
            alike.setdefault((nbytes, kind.trainable), []).append(name)
    return {name for names in alike.values() for name in names[len(names) % world_size :]}


def _excluded(model: nn.Module, exclude: Iterable[str | Tensor]) -> set[int]:
    found = set()
    for entry in [exclude] if isinstance(exclude, str) else exclude:
        if not isinstance(entry, str):
            found.add(id(entry))
            continue
        named = model.named_parameters(remove_duplicate=False)
        matches = {id(p) for name, p in named if fnmatchcase(name, entry)}
        if not matches:
            raise ZeroError(f"exclude={entry!r} matches no parameter. Try a glob like 'head.*'.")
        found |= matches
    return found


def _candidates(smallest: int, largest: int) -> list[int]:
    if smallest > largest:
        low, high = format_size(smallest), format_size(largest)
        raise ZeroError(f"min_size ({low}) is above max_size ({high}). Set both.")
    doublings = math.ceil(math.log2(largest / smallest))
    return [min(smallest << power, largest) for power in range(doublings + 1)]


def _pack(entries: list[Entry], size: int, rule: Backend) -> list[list[Entry]]:
    """Fill chunks in registration order. Each is as long as its content, so none is half empty."""
    packs: list[list[Entry]] = []
    filling: dict[Kind, tuple[list[Entry], int]] = {}
    for entry in entries:
        if entry.nbytes >= min(size, rule.alone_bytes):
            packs.append([entry])
            continue
        pack, filled = filling.get(entry.kind, ([], 0))
        if not pack or filled + entry.nbytes > size:
            pack, filled = [], 0
            packs.append(pack)
        pack.append(entry)
        filling[entry.kind] = pack, filled + entry.nbytes
    return packs


def _cost(entries: list[Entry], size: int, world_size: int, rule: Backend) -> int:
    """Collectives, padding and buffers, all priced in bytes."""
    count = len(_pack(entries, size, rule))
    padding = count * world_size * rule.alignment // 2
    return count * rule.collective_bytes + padding + 4 * size


def _seconds(entries: list[Entry], size: int, world_size: int, rule: Backend) -> float:
    """Every chunk's latency, and the transfer of the last one, which no computation hides."""
    if size > sum(entry.nbytes for entry in entries) / 8:  # two are in flight, and take memory
        return math.inf
    latency = LATENCY + LATENCY_PER_RANK * world_size
    return len(_pack(entries, size, rule)) * latency + size / BANDWIDTH


def _balance(entries: list[Entry], world_size: int) -> dict[str, int]:
    """An owner for each tensor that cannot be cut: largest first, to the rank with least."""
    loads = [(0, rank) for rank in range(world_size)]
    owners = {}
    for entry in sorted(entries, key=lambda entry: (not entry.kind.trainable, -entry.nbytes)):
        load, rank = loads[0]
        owners[entry.name] = rank
        heapq.heapreplace(loads, (load + entry.nbytes, rank))
    return owners


def _lay_out(
    index: int,
    pack: list[Entry],
    owners: dict[str, int],
    world_size: int,
    rule: Backend,
    exact: bool,
) -> ChunkSpec:
    kind = pack[0].kind
    unit = EXACT_UNIT if exact else max(rule.alignment // kind.dtype.itemsize, 1)
    slots, end = [], 0
    ends = {}
    for name, p, _, _ in sorted(pack, key=lambda entry: owners.get(entry.name, 0)):
        start = _round_up(end, unit)
        # Like `clone`, this keeps the strides of a dense tensor and closes the gaps of any other.
        dense = p if p.is_contiguous() else torch.empty_like(p, device="meta")
        slots.append(Slot(name, tuple(p.shape), dense.stride(), start, p.numel()))
        end = _round_up(start + p.numel(), unit if exact else 1)
        ends[owners.get(name, 0)] = end
    if kind.whole:
        edges = [0]
        for rank in range(world_size):
            edges.append(ends.get(rank, edges[-1]))
        bounds = tuple(edges)
    else:
        length = _round_up(end, unit * world_size) if rule.alignment else end
        bounds = _cut(length // unit, world_size, unit)
    return ChunkSpec(index, tuple(slots), bounds, kind.dtype, kind.block, kind.trainable)


@lru_cache(maxsize=256)
def _cut(units: int, world_size: int, unit: int) -> tuple[int, ...]:
    return tuple(units * rank // world_size * unit for rank in range(world_size + 1))


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
