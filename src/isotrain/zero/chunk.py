"""A chunk as one rank holds it: weights, master copy and gradient of its own range."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from .errors import ZeroError
from .plan import ChunkSpec, Piece, Slot
from .shard import Shard
from .torch_internals import foreach_add_, swap_contents, version


class Chunk:
    flat: Tensor  # the whole chunk; missing while stage 3 has freed it
    own: Tensor  # this rank's range, as the model sees it
    master: Tensor  # what the optimizer steps: `own` itself, or an fp32 or host copy

    def __init__(
        self,
        spec: ChunkSpec,
        params: list[nn.Parameter],
        rank: int,
        device: torch.device,
        offload: bool,
        replica: int = 0,
    ) -> None:
        self.spec, self.params, self.rank, self.replica = spec, params, rank, replica
        self.device, self.offload = device, offload
        self.range = slice(spec.bounds[rank], spec.bounds[rank + 1])
        self.resident = spec.block is None
        self.views: list[Tensor] = []  # of `flat`, one for each parameter
        self.grad: Tensor | None = None  # of the range, summed over ranks
        self._training = False
        self._published = 0  # the shards' version
        self._displaced: Tensor | None = None  # the master before an edit that may be taken back
        self._checksums: Tensor | None = None  # of `own`, when it last matched an offloaded master

    def load(self, index: int, value: Tensor) -> None:
        """Take over one parameter, given its first value in the strides of its slot."""
        if not hasattr(self, "own"):  # as late as possible, while the model's own copy shrinks
            self._allocate()
        if piece := self.spec.piece(index, self.rank):
            part = in_memory_order(value)[piece.offset : piece.offset + piece.numel]
            self.master[piece.start : piece.start + piece.numel] = part
            self.own[piece.start : piece.start + piece.numel] = part
        data = self.views[index].copy_(value) if self.resident else self._placeholders[index]
        set_data(self.params[index], data)

    @cached_property
    def shards(self) -> list[tuple[Piece, Shard]]:
        shards, master = [], self.master.data  # they share a version that only they advance
        for piece in self.spec.pieces(self.rank):
            slot = self.spec.slots[piece.slot]
            values = nn.Parameter(self.cut(master, piece), self.spec.trainable)
            shard = Shard(slot.name, slot.shape, piece.offset, values, replica=self.replica)
            shards.append((piece, shard))
        return shards

    def cut(self, source: Tensor, piece: Piece) -> Tensor:
        """One parameter's part of a tensor that spans the range: flat, unless it is all of it."""
        slot, start = self.spec.slots[piece.slot], source.storage_offset() + piece.start
        if piece.numel == slot.numel:
            return source.as_strided(slot.shape, slot.stride, start)
        return source.as_strided((piece.numel,), (1,), start)

    def split(self, flat: Tensor) -> list[Tensor]:
        return [flat.as_strided(slot.shape, slot.stride, slot.start) for slot in self.spec.slots]

    def attach(self, flat: Tensor) -> None:
        self.flat, self.views = flat, self.split(flat)
        for parameter, view in zip(self.params, self.views, strict=True):
            parameter.data = view

    def detach(self) -> None:
        del self.flat
        self.views = []
        for parameter, placeholder in zip(self.params, self._placeholders, strict=True):
            parameter.data = placeholder

    def keep_edits(self, undo: ExitStack | None = None) -> Tensor:
        """Bring into `own` whatever the user wrote to the parameters, even by rebinding `.data`.

        The user may have kept the old `.data` to put it back later. So a chunk that is about to be
        freed leaves that memory alone, and any other tells `undo` how to restore it.
        Returns the whole chunk, with the edits.
        """
        flat = self.flat
        for parameter, view, slot in zip(self.params, self.views, self.spec.slots, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                if _form(parameter) != _form(view):
                    raise ZeroError(
                        f"{slot.name} changed its shape, dtype or device after it was sharded. "
                        "Move and cast the model before building ZeroOptimizer."
                    )
                if not self.resident:
                    flat = flat.clone() if flat is self.flat else flat
                    view = flat.as_strided(slot.shape, slot.stride, slot.start)
                elif undo is not None:
                    undo.callback(view.copy_, view.clone())
                    undo.callback(setattr, parameter, "data", parameter.data)
                parameter.data = view.copy_(parameter.detach())
        if self.own is self.flat and flat is not self.flat:
            self.own, self.master = flat, flat if self.master is self.own else self.master
            self._point_shards()
        elif not self.resident:
            self.own.copy_(flat[self.range])
        return flat

    def update_master(self, for_now: bool = False) -> None:
        """Where `own` is no longer the master's rounding, the user has set it, and that counts.

        After an edit `for_now`, the master gets its exact values back when `own` does.
        """
        if self.master is self.own or self._is_as_published():
            return
        own, exact = self.own.to(self.master.device), self.master
        if self._displaced is not None:
            exact = self._displaced.to(exact.device)
        unchanged = exact.to(own.dtype) == own
        remember = for_now and exact.dtype != own.dtype and not unchanged.all()
        self._displaced = exact.to("cpu", copy=exact is self.master) if remember else None
        torch.where(unchanged, exact, own, out=self.master)
        self._note_weights()

    def current_master(self) -> Tensor:
        if self._displaced is not None:  # the weights may have been swapped back since
            self.update_master(for_now=True)
        return self.master

    def set_master(self, values: Tensor) -> None:
        self.master.copy_(values)
        self._displaced = self._checksums = None

    @property
    def unpublished(self) -> bool:
        """Whether the shards were written since the model last got their values."""
        return bool(self.shards) and version(self.shards[0][1].values) != self._published

    def mark_published(self) -> None:
        self._published = version(self.shards[0][1].values) if self.shards else 0

    def publish(self) -> None:
        if self.master is not self.own:
            self.own.copy_(self.master)
            self._displaced = None
            self._note_weights()

    def thaw(self) -> None:
        """A chunk that was frozen at first gets its master copy when it starts to train."""
        if not self._training:
            self._allocate_master()
            self._point_shards()
            for _, shard in self.shards:
                shard.values.requires_grad_()

    def emptied(self) -> "Chunk":
        """What takes this chunk's place when another optimizer gets its parameters."""
        spec = replace(self.spec, slots=(), bounds=(0,) * len(self.spec.bounds))
        empty = Chunk(spec, [], self.rank, self.device, offload=False)
        empty.own = empty.master = self._zeros(0)
        return empty

    def gradient(self) -> Tensor:
        """The reduced gradient of the range. It is zero if nothing has been reduced."""
        if self.grad is None:
            self.grad = self._zeros(self.range.stop - self.range.start).to(self.spec.master_dtype)
        return self.grad

    def take_gradient(self) -> Tensor:
        """Remove the parameters' gradients and return them as one flat tensor."""
        parts, end = [], 0
        for parameter, slot in zip(self.params, self.spec.slots, strict=True):
            if (grad := parameter.grad) is not None:
                if slot.start > end:
                    parts.append(self._no_gradient(slot.start - end))
                parts.append(_flattened(grad, slot))
                parameter.grad, end = None, slot.start + slot.numel
        if end < self.spec.bounds[-1] or not parts:
            parts.append(self._no_gradient(self.spec.bounds[-1] - end))
        # A tensor that fills its chunk travels in autograd's own memory.
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def add_own_gradient(self) -> None:
        """On one rank nothing travels, so the parameters' gradients are added where they belong."""
        total, sums, terms = self.gradient(), [], []
        for parameter, slot in zip(self.params, self.spec.slots, strict=True):
            if parameter.grad is not None:
                sums.append(total[slot.start : slot.start + slot.numel])
                terms.append(_flattened(parameter.grad, slot))
                parameter.grad = None
        if terms:
            foreach_add_(sums, terms)

    def add_gradient(self, flat: Tensor, received: list[Tensor], in_place: bool) -> None:
        """Add a finished reduction. `in_place` keeps `flat` alive to hold it, as stage 1 does."""
        parts = [flat[self.range], *received]
        if self.grad is None and received and not in_place:
            self.grad = parts.pop(1).to(self.spec.master_dtype)
        elif self.grad is None:
            copy = not in_place and parts[0].numel() < flat.numel()
            self.grad = parts.pop(0).to(self.spec.master_dtype, copy=copy)
        for part in parts:
            self.grad += part

    def add_in_order(self, terms: list[Tensor]) -> None:
        """Add every rank's gradient for this range, one after the other."""
        if self.grad is None:
            # The first two commute, so the sum may begin in a buffer that was received.
            first = int(self.rank == 0 and len(terms) > 1)
            start = terms.pop(first)
            is_part = start.untyped_storage().nbytes() > start.nbytes  # it would keep all alive
            self.grad = start.to(self.spec.master_dtype, copy=is_part)
        for term in terms:
            self.grad += term

    def _note_weights(self) -> None:
        self._checksums = checksums(self.own) if self.offload and self._displaced is None else None

    def _is_as_published(self) -> bool:
        """Found on the device, so that offloaded weights go to the host only after an edit."""
        if self._checksums is None or self.unpublished:
            return False
        return torch.equal(self._checksums, checksums(self.own))

    def _point_shards(self) -> None:
        for piece, shard in self.shards:
            Tensor.data.__set__(shard.values, self.cut(self.master, piece))  # type: ignore[attr-defined]

    def _allocate(self) -> None:
        if self.resident:
            self.flat = self._zeros(self.spec.bounds[-1])
            self.views, self.own = self.split(self.flat), self.flat[self.range]
        else:
            self.own = self._zeros(self.range.stop - self.range.start)
        self.master = self.own
        if self.spec.trainable:
            self._allocate_master()

    def _allocate_master(self) -> None:
        self._training = True
        if self.offload or self.spec.master_dtype != self.spec.dtype:
            device = "cpu" if self.offload else self.device
            pin = self.offload and self.device.type == "cuda"
            dtype = self.spec.master_dtype
            empty = torch.empty(self.own.numel(), dtype=dtype, device=device, pin_memory=pin)
            self.master = empty.copy_(self.own)

    @cached_property
    def _placeholders(self) -> list[Tensor]:
        """What freed parameters hold: their shapes without memory, and NaN if ever read."""
        fill = math.nan if self.spec.dtype.is_floating_point else 0
        value = torch.full((), fill, dtype=self.spec.dtype, device=self.device)
        return [value.expand(slot.shape) for slot in self.spec.slots]

    def _no_gradient(self, numel: int) -> Tensor:
        """Negative zeros, the one value whose addition changes no bit of any other."""
        zero = complex(-0.0, -0.0) if self.spec.dtype.is_complex else -0.0
        return torch.full((numel,), zero, dtype=self.spec.dtype, device=self.device)

    def _zeros(self, numel: int) -> Tensor:
        return torch.zeros(numel, dtype=self.spec.dtype, device=self.device)


def checksums(flat: Tensor) -> Tensor:
    """The sums of its bits by rows and by columns, so that moving values about shows too."""
    words = flat.view({1: torch.int8, 2: torch.int16}.get(flat.itemsize, torch.int32))
    even = len(words) - len(words) % 1024
    sums = [words[even:].long()]
    for tile in words[:even].view(-1, 1024).split(4096):  # the sums make a 64-bit copy
        sums += [tile.sum(0), tile.sum(1)]
    return torch.cat(sums)


def in_memory_order(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))


def with_strides(tensor: Tensor, stride: tuple[int, ...]) -> Tensor:
    if tensor.stride() == stride:
        return tensor
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)


def set_data(parameter: Tensor, data: Tensor) -> None:
    """Like `parameter.data = data`, which refuses to leave the meta device."""
    if parameter.is_meta:
        swap_contents(parameter, data.data.requires_grad_(parameter.requires_grad))
    else:
        parameter.grad, parameter.data = None, data


def _flattened(grad: Tensor, slot: Slot) -> Tensor:
    if grad.is_sparse:
        raise ZeroError(
            f"{slot.name} has a sparse gradient, which cannot be sharded. Make it dense."
        )
    if grad.requires_grad or grad.is_conj():
        grad = grad.detach().resolve_conj()
    return in_memory_order(with_strides(grad, slot.stride))


def _form(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.dtype, tensor.device
