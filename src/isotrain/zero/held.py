"""Stage 3: the blocks whose weights this rank holds, and how they come and go.

Freeing a block drops references and never takes memory away from under a tensor. Whatever needs
the weights later (a saved tensor, a read from outside) gathers them again.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from torch import Tensor

from .chunk import Chunk
from .peers import Peers, Transfer
from .pool import Pool
from .saved import SavedWeights
from .torch_internals import storage_id, without_subclass_dispatch


@dataclass(eq=False)
class Block:
    index: int
    chunks: list[Chunk]
    classes: list[tuple[Tensor, type, type]] = field(default_factory=list)  # plain and guard
    arriving: list[tuple[Tensor, Transfer]] = field(default_factory=list)
    attached: bool = False  # its parameters point at the gathered values
    exposed: bool = False  # the user's code may have written to it
    users: int = 0

    def use(self, change: int) -> None:
        """While a block runs its parameters are ordinary ones, and it cannot be freed."""
        self.users += change
        for parameter, plain, guard in self.classes:
            parameter.__class__ = plain if self.users else guard


class GatheredBlocks(set[Block]):
    """Those that are attached or arriving."""

    def __init__(self, peers: Peers, pool: Pool, saved: SavedWeights) -> None:
        super().__init__()
        self._peers, self._pool, self._saved = peers, pool, saved

    def gather(self, block: Block, keep: bool) -> None:
        """Without `keep`, only another rank wants it."""
        arriving = []
        for chunk in block.chunks:
            numel = chunk.spec.bounds[-1]
            whole = chunk.own.numel() == numel
            flat = chunk.own if whole else self._pool.take(numel, chunk.spec.dtype)
            arriving.append((flat, self._peers.gather(flat, chunk.own, chunk.spec)))
        if keep and block not in self:
            block.arriving = arriving
            self.add(block)
        else:
            for _, transfer in arriving:
                transfer.wait()

    def attach(self, block: Block) -> None:
        if block.attached:
            return
        with without_subclass_dispatch():
            for chunk, (flat, transfer) in zip(block.chunks, block.arriving, strict=True):
                transfer.wait()
                chunk.attach(flat)
                self._saved.gathered[storage_id(flat)] = chunk
        block.arriving, block.attached = [], True

    def detach(self, block: Block, keep_edits: bool = True) -> None:
        """The block stays held, as if it had just arrived."""
        if not block.attached or block.users:
            return
        with without_subclass_dispatch():
            for chunk in block.chunks:
                flat = chunk.keep_edits() if block.exposed and keep_edits else chunk.flat
                block.arriving.append((flat, Transfer()))
                del self._saved.gathered[storage_id(chunk.flat)]
                chunk.detach()
        block.attached = block.exposed = False

    def idle(self, but: Collection[Block | None] = ()) -> list[Block]:
        return [block for block in self if not block.users and block not in but]

    def free(self, block: Block, keep_edits: bool) -> None:
        self.detach(block, keep_edits)
        self.remove(block)
        while block.arriving:
            block.arriving.pop()[1].wait()
