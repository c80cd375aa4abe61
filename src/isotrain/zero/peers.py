"""Every byte that the library sends: NCCL's collectives on GPUs, plain messages on gloo.

gloo's reduce-scatter is a whole all-reduce and its all-gather copies twice, so sending each range
straight to its owner is several times faster there.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from . import groups
from .errors import ZeroError
from .plan import ChunkSpec
from .pool import Pool
from .torch_internals import device_types

Bounds = tuple[int, ...]
MESSAGE_DEVICES = ("cpu",)
_free_tag: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


@dataclass
class Transfer:
    works: list[Any] = field(default_factory=list)
    received: list[Tensor] = field(default_factory=list)

    def wait(self) -> list[Tensor]:
        while self.works:  # a second wait on a gloo message would block for ever
            self.works.pop().wait()
        return self.received


class Peers:
    """The ranks that share a model, on groups that the user's own collectives cannot disturb."""

    replica = 0  # which group of ranks this is, where each has a copy of the shards

    def __init__(self, group: Any, device: torch.device) -> None:
        alone = not (dist.is_available() and dist.is_initialized())
        self.group: Any = None
        if not alone:
            self.group = group or dist.group.WORLD
        self.rank = 0 if alone else dist.get_rank(group)
        self.size = 1 if alone else dist.get_world_size(group)
        self.device = device
        self.native = device.type not in MESSAGE_DEVICES
        self._others = [(self.rank + step) % self.size for step in range(1, self.size)]
        self._tag = 0
        if self.size == 1:
            return
        if device.type not in device_types(self.group):
            raise ZeroError(
                f"The model is on {device}, which the process group cannot reach. "
                "Use gloo for the CPU and nccl for GPUs."
            )
        if self.native:
            lease = groups.lease(self.group, device, self)
            self._control, self._data = lease.control, lease.data
            return
        self._control, self._up, self._down = groups.channels(self.group, device)
        self._tag = _free_tag.get(self.group, 0)

    @property
    def everyone(self) -> "Peers":
        """With the ranks of the other replicas."""
        return self

    def average_replicas(self, ranges: list[Tensor]) -> None:
        """Replace each tensor by its mean over the replicas."""

    def reserve_tags(self, num_chunks: int) -> None:
        """One for small messages, then one to reduce and one to gather each chunk."""
        if self.size > 1 and not self.native:
            _free_tag[self.group] = self._tag + 1 + 2 * num_chunks

    def maximum(self, values: Tensor) -> Callable[[], Tensor]:
        """Start an element-wise maximum of host values; the result is a call away."""
        transfer = self._combine(values, dist.ReduceOp.MAX, on_host=True)
        return lambda: reduce(torch.maximum, transfer.wait())

    def sum(self, value: Tensor) -> Tensor:
        return reduce(torch.add, self._combine(value, dist.ReduceOp.SUM, on_host=False).wait())

    def broadcast(self, dense: Tensor, source: int = 0) -> None:
        """Overwrite a flat tensor with one rank's."""
        if self.size > 1 and dense.numel():
            group = self._control if dense.device.type == "cpu" else self._data
            dist.broadcast(dense.view(torch.uint8), group=group, group_src=source)

    def reduce(self, flat: Tensor, spec: ChunkSpec, pool: Pool) -> Transfer:
        """Afterwards this rank's range of `flat`, plus all that was received, is the sum."""
        bounds, tag = spec.bounds, self._tag + 1 + 2 * spec.index
        transfer, own = Transfer(), _range(flat, bounds, self.rank)
        if self.native and self.size > 1:
            if _is_even(bounds):
                scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
                return Transfer([scatter(_real(own), _real(flat), group=self._data, async_op=True)])
            for owner, part in _ranges(flat, bounds):
                work = dist.reduce(_real(part), group=self._data, group_dst=owner, async_op=True)
                transfer.works.append(work)
            return transfer
        for peer in self._others if own.numel() else ():
            transfer.received.append(pool.take(own.numel(), own.dtype))
            self._receive(transfer, transfer.received[-1], peer, tag)
        for peer in self._others:
            self._send(transfer, _range(flat, bounds, peer), peer, tag)
        return transfer

    def exchange(self, flat: Tensor, spec: ChunkSpec, pool: Pool) -> Transfer:
        """Like `reduce`, but nothing is summed: what is received is each rank's part, in order."""
        own = _range(flat, spec.bounds, self.rank)
        if self.native and self.size > 1:
            parts = flat.new_empty(self.size * own.numel())
            sizes = [own.numel()] * self.size, [b - a for a, b in itertools.pairwise(spec.bounds)]
            work = dist.all_to_all_single(_real(parts), _real(flat), *sizes, self._data, True)
            return Transfer([work], list(parts.view(self.size, own.numel())))
        transfer = self.reduce(flat, spec, pool)
        by_rank = dict(zip(self._others, transfer.received, strict=False))
        transfer.received = [by_rank.get(rank, own) for rank in range(self.size)]
        return transfer

    def gather(self, flat: Tensor, own: Tensor, spec: ChunkSpec) -> Transfer:
        """Fill `flat` with every rank's `own`, which may already be a range of it."""
        bounds, tag = spec.bounds, self._tag + 2 + 2 * spec.index
        transfer, mine = Transfer(), _range(flat, bounds, self.rank)
        if mine.data_ptr() != own.data_ptr():
            mine.copy_(own)
        if self.native and self.size > 1:
            if _is_even(bounds):
                gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
                return Transfer([gather(_real(flat), _real(mine), group=self._data, async_op=True)])
            for owner, part in _ranges(flat, bounds):
                work = dist.broadcast(_real(part), group=self._data, group_src=owner, async_op=True)
                transfer.works.append(work)
            return transfer
        for peer in self._others:
            self._receive(transfer, _range(flat, bounds, peer), peer, tag)
        for peer in self._others:
            self._send(transfer, own, peer, tag)
        return transfer

    def _combine(self, values: Tensor, op: Any, on_host: bool) -> Transfer:
        """Afterwards `op` over what was received, which is in rank order, is the result."""
        if self.native and self.size > 1:
            group = self._control if on_host else self._data
            return Transfer([dist.all_reduce(values, op, group, async_op=True)], [values])
        parts = [values if r == self.rank else torch.empty_like(values) for r in range(self.size)]
        transfer = Transfer(received=parts)
        for peer in self._others:
            self._receive(transfer, parts[peer], peer, self._tag)
        for peer in self._others:
            self._send(transfer, values, peer, self._tag)
        return transfer

    def _send(self, transfer: Transfer, part: Tensor, peer: int, tag: int) -> None:
        if part.numel():
            group = self._channel(tag, upwards=peer > self.rank)
            transfer.works.append(dist.isend(part, group=group, tag=tag, group_dst=peer))

    def _receive(self, transfer: Transfer, part: Tensor, peer: int, tag: int) -> None:
        if part.numel():
            group = self._channel(tag, upwards=peer < self.rank)
            transfer.works.append(dist.irecv(part, group=group, tag=tag, group_src=peer))

    def _channel(self, tag: int, upwards: bool) -> Any:
        """Both directions travel at once, and small messages do not queue behind large ones."""
        return self._control if tag == self._tag else self._up if upwards else self._down


class GroupedPeers(Peers):
    """The model is sharded among `size` neighbouring ranks, and each such group has a replica."""

    def __init__(self, everyone: Peers, size: int) -> None:
        if size < 1 or everyone.size % size:
            raise ZeroError(f"group_size={size} must divide the {everyone.size} ranks.")
        within, self._across = groups.split(everyone.group, everyone.device, size)
        super().__init__(within, everyone.device)
        self._everyone, self.replica = everyone, everyone.rank // size

    @property
    def everyone(self) -> Peers:
        return self._everyone

    def reserve_tags(self, num_chunks: int) -> None:
        super().reserve_tags(num_chunks)
        self._everyone.reserve_tags(0)

    def average_replicas(self, ranges: list[Tensor]) -> None:
        ranges = [_real(values) for values in ranges if values.numel()]
        works = [dist.all_reduce(values, group=self._across, async_op=True) for values in ranges]
        for values, work in zip(ranges, works, strict=True):
            work.wait()
            values /= self._everyone.size // self.size


def connect(group: Any, device: torch.device, group_size: int | None) -> Peers:
    peers = Peers(group, device)
    whole = group_size is None or group_size >= peers.size
    return peers if whole else GroupedPeers(peers, group_size or 0)


def _range(flat: Tensor, bounds: Bounds, rank: int) -> Tensor:
    return flat[bounds[rank] : bounds[rank + 1]]


def _ranges(flat: Tensor, bounds: Bounds) -> Iterator[tuple[int, Tensor]]:
    for rank, (low, high) in enumerate(itertools.pairwise(bounds)):
        if low < high:
            yield rank, flat[low:high]


def _is_even(bounds: Bounds) -> bool:
    return bounds[1] > 0 and bounds == tuple(range(0, bounds[-1] + 1, bounds[1]))


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
