"""Buffers change inside the forward pass, and so differently on each rank."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

from isotrain.launch.ranks import Ranks
from isotrain.zero.torch_internals import buffer_slots, unsaved_buffers, version


@contextlib.contextmanager
def on_copies(model: nn.Module) -> Iterator[None]:
    """Run a pass that must leave no trace, on copies of the buffers."""
    originals = [(m, dict(buffer_slots(m))) for m in model.modules() if buffer_slots(m)]
    for module, buffers in originals:
        buffer_slots(module).update(
            {name: b.clone() for name, b in buffers.items() if b is not None}
        )
    try:
        yield
    finally:
        for module, buffers in originals:
            # A buffer that is not saved is a cache, and may belong with other attributes.
            caches = unsaved_buffers(module)
            buffer_slots(module).update({n: b for n, b in buffers.items() if n not in caches})


class Buffers:
    """Makes saved buffers equal on all ranks.

    That is done after every update and not only before a save, so that the moment of an
    interruption cannot change the result. Buffers that no rank has written to cost nothing.
    """

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._ranks = ranks
        self._slots = {
            f"{path}.{name}": (module, name)
            for path, module in model.named_modules()
            for name in buffer_slots(module)
            if name not in unsaved_buffers(module) and ranks.size > 1
        }
        self._seen = self._marks()

    def _marks(self) -> dict[str, tuple[int, int]]:
        held = {key: buffer_slots(module)[name] for key, (module, name) in self._slots.items()}
        return {key: (id(b), version(b)) for key, b in held.items() if b is not None}

    @torch.no_grad()
    def reconcile(self, everything: bool = False) -> None:
        """Floats are averaged and counters take the largest value.

        `everything` also catches writes through `.data`, which leave no mark.
        """
        if not self._slots:
            return
        marks = self._marks()
        # The batch-norm kernel leaves no mark on its statistics, but its counter has one.
        moved = {self._slots[key][0] for key in marks if marks[key] != self._seen.get(key)}
        keys = self._ranks.sum({k: 1 for k in marks if everything or self._slots[k][0] in moved})
        buffers = [getattr(*self._slots[key]) for key in sorted(keys)]
        buffers = [torch.view_as_real(b) if b.is_complex() else b for b in buffers]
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
