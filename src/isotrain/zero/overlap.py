"""Let the gather after a step go on while the next forward pass begins.

Until its chunk has arrived, a parameter wears a class that waits for it at the first read.
"""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from .chunk import Chunk
from .guard import guard_class
from .peers import Transfer


class Arrivals:
    def __init__(self, chunks: list[Chunk], blocks: Iterable[nn.Module]) -> None:
        self._pending: dict[Chunk, Transfer] = {}
        self._classes: dict[Chunk, list[tuple[nn.Parameter, type, type]]] = {}  # plain and guard
        homes = {id(p): chunk for chunk in chunks if chunk.resident for p in chunk.params}
        for chunk in dict.fromkeys(homes.values()):
            waiting = partial(self._waiting, chunk)
            guards = {
                plain: guard_class(plain, waiting, once=True) for plain in map(type, chunk.params)
            }
            self._classes[chunk] = [(p, type(p), guards[type(p)]) for p in chunk.params]
        # A compiled block must find plain parameters, or each read would break its graph.
        self.handles = []
        for block in blocks:
            if own := {homes[id(p)]: None for p in block.parameters() if id(p) in homes}:
                hook = torch.compiler.disable(lambda *_, own=own: self.wait(own))
                self.handles.append(block.register_forward_pre_hook(hook, prepend=True))

    def expect(self, chunk: Chunk, transfer: Transfer) -> None:
        self._pending[chunk] = transfer
        for parameter, _, guard in self._classes.get(chunk, ()):
            parameter.__class__ = guard

    def wait(self, chunks: Iterable[Chunk] | None = None) -> None:
        """For these chunks, or for all."""
        for chunk in list(self._pending) if chunks is None else chunks:
            if transfer := self._pending.pop(chunk, None):
                transfer.wait()
                for parameter, plain, _ in self._classes.get(chunk, ()):
                    parameter.__class__ = plain

    def _waiting(self, chunk: Chunk) -> Any:
        self.wait([chunk])
        return nullcontext()
