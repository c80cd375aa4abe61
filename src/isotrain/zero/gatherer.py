"""Stage 3: hold a block's parameters only while they are needed.

Freeing a block drops references and never takes memory away from under a tensor. Whatever needs
the weights later (a saved tensor, a read from outside) gathers them again, so hooks decide only
how early that happens.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .chunk import Chunk
from .errors import ZeroError
from .guard import guard_class
from .peers import Peers, Transfer
from .plan import ChunkPlan
from .reducer import AFTER_BACKWARD, BARRIER, NOW, Reducer, Wish, weakly
from .saved import SavedWeights
from .torch_internals import backward_id, storage_id, tree_leaves, without_subclass_dispatch


@dataclass(eq=False)
class Block:
    index: int
    place: int | None  # set if all ranks must run it together
    chunks: list[Chunk]
    classes: list[tuple[Tensor, type, type]] = field(default_factory=list)  # plain and guard
    arriving: list[tuple[Tensor, Transfer]] = field(default_factory=list)
    attached: bool = False
    exposed: bool = False  # the user's code may have written to it
    users: int = 0

    def use(self, change: int) -> None:
        """While a block runs its parameters are ordinary ones, and it cannot be freed."""
        self.users += change
        for parameter, plain, guard in self.classes:
            parameter.__class__ = plain if self.users else guard


class Gatherer(Reducer):
    """Ranks meet whenever one enters a block, and exchange what any of them wishes."""

    end_of_pass = AFTER_BACKWARD

    def __init__(
        self,
        chunks: list[Chunk],
        stepped: set[int],
        plan: ChunkPlan,
        peers: Peers,
        model: nn.Module,
        modules: dict[str, nn.Module],
        in_step: set[str],
        exact: bool = False,
    ) -> None:
        super().__init__(chunks, stepped, plan, peers, exact)
        members: dict[str, list[Chunk]] = {}
        for chunk in chunks:
            if chunk.spec.block is not None:
                members.setdefault(chunk.spec.block, []).append(chunk)
        self._named = {
            name: self._block(name, i, members, in_step) for i, name in enumerate(members)
        }
        self._blocks = list(self._named.values())
        self._by_module = {modules[name]: block for name, block in self._named.items()}
        self.num_blocks = len(self._blocks)
        self._model, self._end = model, len(self.places)
        self.places.append("the end of the model's forward")
        self._saved = SavedWeights([c for c in chunks if not c.resident], self._on_unpack)

        self._held: set[Block] = set()  # attached or arriving
        self._calls: list[tuple[Block, ExitStack]] = []
        self._in_forward = False
        self._backward_blocks: dict[int, Block] = {}  # where each backward pass is
        self._ready: set[int] = set()  # chunks to reduce at the next meeting
        self._last: tuple[bool, Block] | None = None
        self._successors: dict[tuple[bool, Block], Block | None] = {}

        def hook(method: Any) -> Any:  # a function, so that copying a hook does not copy us
            return torch.compiler.disable(lambda *arguments: method(*arguments))

        for module in self._by_module:
            self.handles += [
                module.register_forward_pre_hook(hook(self._before_block), prepend=True),
                module.register_forward_hook(hook(self._after_block), always_call=True),
            ]
        self.handles += [
            model.register_forward_pre_hook(hook(self._before_model), prepend=True),
            model.register_forward_hook(hook(self._after_model)),
        ]

    def barrier(self, place: int) -> None:
        self._in_forward = False
        while self._backward_blocks:  # left by a backward that raised
            self._backward_blocks.popitem()[1].use(-1)
        self.release()
        self._ready.clear()
        super().barrier(place)

    def release(self, keep_edits: bool = True, but: tuple[Block | None, ...] = ()) -> None:
        for block in [held for held in self._held if not held.users and held not in but]:
            if block.arriving:
                self.conclude()
            self._held.remove(block)
            while block.arriving:
                block.arriving.pop()[1].wait()
            with without_subclass_dispatch():
                for chunk in block.chunks if block.attached else ():
                    if block.exposed and keep_edits:
                        chunk.keep_edits()
                    del self._saved.gathered[storage_id(chunk.flat)]
                    chunk.detach()
            block.attached = block.exposed = False

    def give_up(self, claimed: set[int]) -> None:
        for block in self._blocks:
            if gone := [c for c in block.chunks if not claimed.isdisjoint(map(id, c.params))]:
                self._fetch(block)
                block.use(+1)
                for chunk in gone:
                    self._saved.forget(chunk)
                    self.chunks[chunk.spec.index] = chunk.emptied()
                    block.chunks.remove(chunk)
                kept = {id(p) for chunk in block.chunks for p in chunk.params}
                block.classes = [entry for entry in block.classes if id(entry[0]) in kept]
                block.use(-1)
                self.release()

    def unhook(self) -> None:
        super().unhook()
        for block in self._blocks:
            self._fetch(block)
            block.use(+1)

    def _block(self, name: str, index: int, members: dict, in_step: set[str]) -> Block:
        block = Block(index, len(self.places) if name in in_step else None, members[name])
        self.places.append(f"block {name}")
        params = [p for chunk in block.chunks for p in chunk.params]
        reading = partial(self._reading, block)
        guards = {plain: guard_class(plain, reading) for plain in set(map(type, params))}
        block.classes = [(p, type(p), guards[type(p)]) for p in params]
        block.use(0)
        return block

    def _enter(self, block: Block, backward: bool) -> None:
        """Free the blocks before, start reducing their gradients, and prefetch the next."""
        here = backward, block
        if backward and here == self._last and block.attached:
            return
        self.conclude()
        self._leave_for(block if self._last and self._last[0] == backward else None)
        self._last = here
        beside = block.index + (-1 if backward else 1)
        guess = self._blocks[beside] if 0 <= beside < self.num_blocks else None
        following = self._successors.get(here, guess)
        self.release(but=(block, following))
        wanted = [b.index for b in (block, following) if b is not None and b not in self._held]
        if backward or block.place is None:
            wish = Wish(NOW, 0, self._take_ready(), wanted)
        else:
            wish = Wish(BARRIER, block.place, (), wanted)
        # With its weights prefetched, a rank need not wait: the pass ends with another meeting.
        self.meet(wish, ahead=block in self._held and (backward or self._in_forward))
        self._attach(block)

    def _leave_for(self, block: Block | None) -> None:
        if self._last is not None:
            self._successors[self._last], self._last = block, None

    def _fetch(self, block: Block) -> None:
        if block not in self._held:
            try:
                self.meet(Wish(NOW, gather=[block.index]))
            except RuntimeError as error:
                raise ZeroError(
                    f"Rank {self.peers.rank} read the weights of a block, and another rank did not "
                    "answer. At stage 3, read them on all ranks, or use full_model_state_dict()."
                ) from error
        elif not block.attached:
            self.conclude()
        self._attach(block)

    def _serve_blocks(self, blocks: Sequence[int], mine: Sequence[int]) -> None:
        for index in blocks:
            block, arriving = self._blocks[index], []
            for chunk in block.chunks:
                numel = chunk.spec.bounds[-1]
                whole = chunk.own.numel() == numel
                flat = chunk.own if whole else self.pool.take(numel, chunk.spec.dtype)
                arriving.append((flat, self.peers.gather(flat, chunk.own, chunk.spec)))
            if index in mine and block not in self._held:
                block.arriving = arriving
                self._held.add(block)
            else:  # only another rank wanted it
                for _, transfer in arriving:
                    transfer.wait()

    def _attach(self, block: Block) -> None:
        if block.attached:
            return
        with without_subclass_dispatch():
            for chunk, (flat, transfer) in zip(block.chunks, block.arriving, strict=True):
                transfer.wait()
                chunk.attach(flat)
                self._saved.gathered[storage_id(flat)] = chunk
        block.arriving, block.attached = [], True

    def _before_block(self, module: nn.Module, args: Any) -> None:
        if block := self._by_module.get(module):
            recomputing = _in_backward()
            if recomputing:
                self.watch_backward()
            self._enter(block, backward=recomputing)
            block.exposed |= not recomputing
            call = ExitStack()
            call.enter_context(self._saved.hooks())
            block.use(+1)
            self._calls.append((block, call))

    def _after_block(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._calls or self._calls[-1][0] is not self._by_module.get(module):
            return  # entering it failed, or it belongs to a copy of the model
        block, call = self._calls.pop()
        call.close()
        block.use(-1)
        if torch.is_autocast_enabled(self.peers.device.type):
            torch.clear_autocast_cache()  # it would keep a copy of every block's weights
        inputs = set(map(id, args))
        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None and id(leaf) not in inputs:
                leaf.grad_fn.register_prehook(weakly(self._before_backward, block.index))

    def _before_model(self, module: nn.Module, args: Any) -> None:
        self._in_forward |= module is self._model and not _in_backward()

    def _after_model(self, module: nn.Module, args: Any, output: Any) -> None:
        if module is self._model and not _in_backward():
            self._in_forward = False
            last = self._last[1] if self._last and torch.is_grad_enabled() else None
            self._leave_for(None)
            self.release(but=(last,))  # backward begins with the last block
            self.meet(Wish(BARRIER, self._end))

    def _before_backward(self, index: int, grads: Any) -> None:
        self.watch_backward()
        block, task = self._blocks[index], backward_id()
        if previous := self._backward_blocks.pop(task, None):
            previous.use(-1)
        self._enter(block, backward=True)
        self._backward_blocks[task] = block
        block.use(+1)

    def _on_unpack(self, chunk: Chunk) -> None:
        block = self._named[chunk.spec.block or ""]
        if not block.attached and _in_backward():
            self.watch_backward()
            self._enter(block, backward=True)
        self._fetch(block)

    @contextmanager
    def _reading(self, block: Block) -> Iterator[None]:
        if not block.attached and _in_backward():
            self.watch_backward()
        # Between passes, what was read stays: a state dict that is being filled, for example.
        if not block.attached and (self._in_forward or _in_backward()):
            self.release(but=tuple(held for held in self._held if not held.attached))
        self._fetch(block)
        block.exposed = True
        block.users += 1
        try:
            with self._saved.hooks():
                yield
        finally:
            block.users -= 1

    def _advance(self, index: int) -> None:
        if self._is_ready(index) or not (self.chunks[index].resident or self.exact):
            self._ready.add(index)

    def _take_ready(self) -> list[int]:
        if self.exact:  # a chunk stays on offer until it is complete on all ranks
            return list(self._ready - (self._sent or set()))
        ready, self._ready = list(self._ready), set()
        return ready

    def _on_end(self, task: int) -> None:
        if block := self._backward_blocks.pop(task, None):
            block.use(-1)
        super()._on_end(task)

    def _after_backward(self) -> None:
        self._leave_for(None)
        self.release()
        self._ready.clear()
        self.conclude()
        waiting = [index for index, arrived in enumerate(self._arrived) if arrived]
        self.meet(Wish(AFTER_BACKWARD, reduce=waiting))
        self.drain()


def _in_backward() -> bool:
    return backward_id() != -1
