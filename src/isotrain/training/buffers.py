"""Buffers that change inside the forward pass would do so differently on each rank."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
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
    """Refuses a forward pass that writes a saved buffer, where the layout would matter.

    BatchNorm and spectral norm are left to norms.py.
    """

    def __init__(self, model: nn.Module, ranks: Ranks, exact: bool = False) -> None:
        self._ranks, self._exact, self._updates = ranks, exact, 0
        self._slots = other_buffers(model) if exact or ranks.size > 1 else {}
        self._saved = {k for k, (m, name) in self._slots.items() if name not in unsaved_buffers(m)}
        self._rewritten: set[str] = set()  # by passes that left their values as they were

    @contextlib.contextmanager
    def watching(self, training: bool = True) -> Iterator[None]:
        """Wraps the passes of an update, or of an evaluation."""
        self._updates += training
        # A write through `.data` shows only in the values, which cost more to compare.
        by_value = self._exact or not training or self._updates.bit_count() == 1
        if not (self._saved or (self._slots and by_value)):
            yield
            return
        marks = self._marks()
        before = {k: _copy(self._buffer(k)) for k in (self._slots if by_value else self._rewritten)}
        yield
        touched = {key for key, mark in self._marks().items() if mark != marks.get(key)}
        self._rewritten |= touched
        written = touched - before.keys()
        written |= {key for key in before if not same_values(before[key], self._buffer(key))}
        if found := sorted(self._ranks.sum(dict.fromkeys(written, 1))):
            self._complain(found)

    def _complain(self, keys: list[str]) -> None:
        advice = "Write such state in after_update(step, outputs), as in docs/models.md"
        if saved := [key for key in keys if key in self._saved]:
            what = f"A forward pass writes the buffer{'s' * (len(saved) > 1)} {', '.join(saved)}"
            if self._exact:
                raise UserError(f"{what}, so exact=true cannot hold. {advice}.")
            raise UserError(
                f"{what}, which each rank would do from its own samples. {advice}, or set "
                "num_processes=1."
            )
        log.warning(
            f"A forward pass writes {', '.join(keys)}, which is not saved and so is taken for a "
            "cache. Each rank keeps its own."
        )
        for key in keys:
            del self._slots[key]

    def _buffer(self, key: str) -> Any:
        module, name = self._slots[key]
        return buffer_slots(module)[name]

    def _marks(self) -> dict[str, tuple[int, int]]:
        held = {key: self._buffer(key) for key in self._saved}
        return {key: (id(b), version(b)) for key, b in held.items() if b is not None}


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
