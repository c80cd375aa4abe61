"""Buffers change inside the forward pass, and so differently on each rank."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from isotrain.training.norms import norm_buffers
from isotrain.zero.torch_internals import buffer_slots, unsaved_buffers, version

log = logging.getLogger(__name__)


class on_copies:
    """Run passes that must leave no trace, each on copies of the buffers as they are now."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [module for module in model.modules() if buffer_slots(module)]
        # A buffer that is not saved is a cache, and may belong with other attributes.
        self._starts = [
            {n: _copy(b) for n, b in buffer_slots(m).items() if n not in unsaved_buffers(m)}
            for m in self._modules
        ]
        self._originals: list[list[dict[str, Any]]] = []

    def __enter__(self) -> None:
        self._originals.append([])
        for module, start in zip(self._modules, self._starts, strict=True):
            slots = buffer_slots(module)
            self._originals[-1].append({name: slots[name] for name in start})
            slots.update({name: _copy(b) for name, b in (slots | start).items()})

    def __exit__(self, *_: object) -> None:
        for module, originals in zip(self._modules, self._originals.pop(), strict=True):
            buffer_slots(module).update(originals)


def _copy(buffer: Tensor | None) -> Tensor | None:
    if buffer is None:
        return None
    copy = buffer.clone()
    vars(copy).update(vars(buffer))  # spectral norm's count of calls travels with its buffer
    return copy


class Buffers:
    """Notices buffers that forward passes write, and makes the saved ones equal on all ranks.

    That is done after every update and not only before a save, so that the moment of an
    interruption cannot change the result. BatchNorm and spectral norm are left to `Norms`.
    """

    def __init__(self, model: nn.Module, ranks: Ranks, exact: bool = False) -> None:
        self._ranks, self._exact, self._updates = ranks, exact, 0
        self._slots = other_buffers(model)
        self._saved = {k for k, (m, name) in self._slots.items() if name not in unsaved_buffers(m)}
        self._written: set[str] = set()
        self._seen = self._marks()

    @contextlib.contextmanager
    def watching(self, training: bool = True) -> Iterator[None]:
        """Wraps the passes of an update, or of an evaluation."""
        self._updates += training
        # A write through `.data` shows only in the values, which cost more to compare.
        by_value = self._exact or not training or self._updates.bit_count() == 1
        if not (self._saved or (self._slots and by_value)):
            yield
            return
        self._seen = self._marks()
        before = {key: _copy(self._buffer(key)) for key in self._slots} if by_value else {}
        yield
        written = {key for key in before if not same_values(before[key], self._buffer(key))}
        found = self._ranks.sum(dict.fromkeys(written if by_value else self._marked(), 1))
        if new := sorted(found.keys() - self._written):
            self._written.update(new)
            self._object_to(new)
        self._equalise(self._written & self._saved)

    def reconcile(self, everything: bool = False) -> None:
        """Equalise the buffers that were written to, or `everything` that is saved."""
        if self._saved and not self._exact:
            marked = (
                self._saved if everything else self._ranks.sum(dict.fromkeys(self._marked(), 1))
            )
            self._equalise(set(marked))

    def _object_to(self, keys: list[str]) -> None:
        what = f"A forward pass writes the buffer{'s' * (len(keys) > 1)} {', '.join(keys)}"
        advice = "Write such state in after_update(step, outputs): see docs/models.md."
        if self._exact and self._saved.intersection(keys):
            raise UserError(f"{what}, so exact=true cannot hold. {advice}")
        log.warning(f"{what}, so the results may depend on the process count. {advice}")

    def _buffer(self, key: str) -> Any:
        module, name = self._slots[key]
        return buffer_slots(module)[name]

    def _marks(self) -> dict[str, tuple[int, int]]:
        held = {key: self._buffer(key) for key in self._saved}
        return {key: (id(b), version(b)) for key, b in held.items() if b is not None}

    def _marked(self) -> set[str]:
        return {key for key, mark in self._marks().items() if mark != self._seen.get(key)}

    @torch.no_grad()
    def _equalise(self, keys: set[str]) -> None:
        """Floats are averaged and counters take the largest value."""
        buffers = [self._buffer(key) for key in sorted(keys) if self._ranks.size > 1]
        buffers = [torch.view_as_real(b) if b.is_complex() else b for b in buffers if b is not None]
        for floating in (True, False):
            if alike := [b for b in buffers if b.is_floating_point() == floating]:
                self._reduce(alike, floating)
        self._seen = self._marks()

    def _reduce(self, buffers: list[torch.Tensor], floating: bool) -> None:
        # In double precision, the mean of equal values is exactly that value.
        flat = torch.cat(
            [b.flatten().to(torch.double if floating else torch.long) for b in buffers]
        )
        dist.all_reduce(flat, dist.ReduceOp.SUM if floating else dist.ReduceOp.MAX)
        flat = flat / self._ranks.size if floating else flat
        for buffer, values in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
            buffer.copy_(values.view(buffer.shape))


def other_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The module and name of each buffer that is not BatchNorm's or spectral norm's."""
    return {
        f"{path}.{name}".lstrip("."): (module, name)
        for path, module in model.named_modules()
        for name in buffer_slots(module)
        if name not in norm_buffers(module)
    }


def same_values(one: Tensor | None, other: Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    if one.layout != torch.strided:
        return True  # torch cannot compare sparse tensors, and they are constants such as a graph
    alike = (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
    return alike and (torch.equal(one, other) or torch.allclose(one, other, 0, 0, equal_nan=True))
