"""A chunk plan: where each parameter lies, and which rank owns which range."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .sizes import format_size

# Kernels round a tensor's tail otherwise than its vectorised body, and choose their code by its
# alignment. At multiples of this many elements, a shard is computed as it is in the whole tensor.
EXACT_UNIT = 128


class Slot(NamedTuple):
    """A parameter's place in its chunk, in elements."""

    name: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    start: int
    numel: int


class Piece(NamedTuple):
    """The overlap of a slot with one rank's range."""

    slot: int  # its position in the chunk
    offset: int  # in the parameter
    numel: int
    start: int  # in the rank's range


@dataclass(frozen=True)
class ChunkSpec:
    index: int
    slots: tuple[Slot, ...]
    bounds: tuple[int, ...]  # rank r owns the elements from bounds[r] up to bounds[r + 1]
    dtype: torch.dtype
    block: str | None  # None for a chunk that stays gathered
    trainable: bool

    @property
    def nbytes(self) -> int:
        return self.bounds[-1] * self.dtype.itemsize

    @property
    def master_dtype(self) -> torch.dtype:
        """What the optimizer steps in: never less than fp32."""
        low = self.dtype.is_floating_point and self.dtype.itemsize < 4
        return torch.float32 if low else self.dtype

    def piece(self, index: int, rank: int) -> Piece | None:
        slot, low, high = self.slots[index], self.bounds[rank], self.bounds[rank + 1]
        if slot.numel == 0:  # a checkpoint needs somebody to own even this
            return Piece(index, 0, 0, 0) if rank == 0 else None
        first, last = max(slot.start, low), min(slot.start + slot.numel, high)
        return Piece(index, first - slot.start, last - first, first - low) if first < last else None

    def pieces(self, rank: int) -> Iterator[Piece]:
        return filter(None, (self.piece(index, rank) for index in range(len(self.slots))))


class RankMemory(NamedTuple):
    """The bytes that one rank allocates for its chunks. Optimizer state is not included."""

    weights: int
    gradients: int
    masters: int  # on the host under offload
    buffers: int  # at their peak: gradients on their way, and gathered blocks
    moving: int  # the part of `buffers` that is whole gradients, and so is absent in forward

    @property
    def pooled(self) -> int:
        """The buffers that stay between passes."""
        return self.buffers - self.moving


@dataclass(frozen=True)
class ChunkPlan:
    chunks: tuple[ChunkSpec, ...]
    chunk_bytes: int  # the most that is packed together; a larger tensor is a chunk by itself
    world_size: int
    stage: int
    backend: str
    search_seconds: float
    whole_blocks: int = 0  # at stage 3, those that are too small to be worth gathering

    @property
    def num_chunks(self) -> int:
        return len(self.chunks)

    @property
    def used_bytes(self) -> int:
        return sum(slot.numel * spec.dtype.itemsize for spec in self.chunks for slot in spec.slots)

    @property
    def wasted_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.chunks) - self.used_bytes

    @property
    def window_bytes(self) -> int:
        """How much gradient may be on its way at once."""
        slack = min(sum(spec.nbytes for spec in self.chunks if spec.trainable) // 16, 2**24)
        return max(
            2 * self.chunk_bytes, slack, _largest_block(s for s in self.chunks if s.trainable)
        )

    @property
    def widens(self) -> bool:
        """Whether 16-bit gradients are cast to fp32 before they are sent."""
        low = any(spec.trainable and spec.master_dtype != spec.dtype for spec in self.chunks)
        return low and self.backend == "nccl" and self.world_size > 1

    @property
    def anchor_bytes(self) -> int:
        """The largest gradient that a CPU rank may keep into the next update. See `Pool.notice`."""
        return min(sum(spec.nbytes for spec in self.chunks if spec.trainable) // 32, 2**23)

    def owned(self, rank: int = 0) -> dict[str, tuple[int, int]]:
        """The offset and length of what `rank` owns of each parameter that its optimizer steps."""
        return {
            spec.slots[piece.slot].name: (piece.offset, piece.numel)
            for spec in self.chunks
            if spec.trainable
            for piece in spec.pieces(rank)
        }

    def memory(self, rank: int = 0, offload: bool = False) -> RankMemory:
        """Parameters that are in no chunk (frozen ones outside stage 3's blocks) come on top."""
        weights = gradients = masters = 0
        for spec in self.chunks:
            own = spec.bounds[rank + 1] - spec.bounds[rank]
            weights += spec.nbytes if spec.block is None else own * spec.dtype.itemsize
            if spec.trainable:
                exact = spec.master_dtype == spec.dtype
                stepped = own * spec.master_dtype.itemsize
                gradients += spec.nbytes if self.stage == 1 and exact else stepped
                masters += stepped if offload or not exact else 0
        sizes = [spec.nbytes for spec in self.chunks if spec.trainable]
        moving = max(min(self.window_bytes, sum(sizes)), max(sizes, default=0))
        if self.widens:  # they travel in fp32, and one is there in both forms
            moving = 2 * moving + max(sizes)
        others, received = self.world_size - 1, 0
        if self.backend == "gloo":  # the pool keeps a set of buffers for each size received
            trainable = (spec for spec in self.chunks if spec.trainable)
            ranges = {(s.bounds[rank + 1] - s.bounds[rank]) * s.dtype.itemsize for s in trainable}
            pooled = min(others * sum(ranges), 2 * moving + others * max(ranges, default=0))
            received = max(moving * others // self.world_size, pooled)
        lacking = (s for s in self.chunks if s.bounds[rank + 1] - s.bounds[rank] < s.bounds[-1])
        gathered = 2 * _largest_block(lacking)  # one runs, one is prefetched
        return RankMemory(weights, gradients, masters, moving + received + gathered, moving)

    def __str__(self) -> str:
        used, wasted = self.used_bytes, self.wasted_bytes
        whole = f"{self.whole_blocks:,} small blocks stay whole; " if self.whole_blocks else ""
        return (
            f"ZeRO stage {self.stage} on {_count(self.world_size, 'rank')}: "
            f"{_count(self.num_chunks, 'chunk')}, chunk size {format_size(self.chunk_bytes)}; "
            f"{format_size(used)} used, {format_size(wasted)} wasted "
            f"({wasted / max(used + wasted, 1):.2%}); {whole}"
            f"searched in {self.search_seconds:.3f} s"
        )


def _largest_block(chunks: Iterable[ChunkSpec]) -> int:
    blocks: Counter[str] = Counter()
    for spec in chunks:
        if spec.block is not None:
            blocks[spec.block] += spec.nbytes
    return max(blocks.values(), default=0)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
