"""Stage 3: hold a block's parameters only while they are needed.

Ranks negotiate at the start and the end of each pass, and in between follow a script (script.py).
A rank whose needs the script lacks asks the others at every block, and they serve it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .backward import weakly
from .blocks import callers_of
from .chunk import Chunk
from .errors import ZeroError
from .guard import guard_class
from .held import Block, GatheredBlocks
from .negotiation import (
    AFTER_BACKWARD,
    AFTER_FORWARD,
    BEFORE_BACKWARD,
    BEFORE_FORWARD,
    NOW,
    Outcome,
    Request,
)
from .peers import Peers
from .plan import ChunkPlan
from .reducer import Reducer
from .saved import SavedWeights
from .script import Playback, Script, Step
from .torch_internals import backward_id, tree_leaves

# Scripts 0 and 1 are for backward, without and with reductions. Then each module that calls blocks
# has two for its forward, without and with gradients.
_FORWARD_SCRIPTS = 2


class Gatherer(Reducer):
    end_of_pass = AFTER_BACKWARD

    def __init__(
        self,
        chunks: list[Chunk],
        stepped: set[int],
        plan: ChunkPlan,
        peers: Peers,
        model: nn.Module,
        modules: dict[str, nn.Module],
        exact: bool = False,
    ) -> None:
        super().__init__(chunks, stepped, plan, peers, exact)
        members: dict[str, list[Chunk]] = defaultdict(list)
        for chunk in (chunk for chunk in chunks if not chunk.resident):
            members[chunk.spec.block or ""].append(chunk)
        self._named = {name: self._block(i, members[name]) for i, name in enumerate(members)}
        self._blocks = list(self._named.values())
        self._by_module = {modules[name]: block for name, block in self._named.items()}
        self._callers = {caller: i for i, caller in enumerate(callers_of(model, members))}
        self.num_blocks = len(self._blocks)
        self._saved = SavedWeights([c for c in chunks if not c.resident], self._on_unpack)
        self._held = GatheredBlocks(peers, self.pool, self._saved)

        self._scripts: dict[int, Script] = {}
        self._playback: Playback | None = None
        self._forward: nn.Module | None = None  # the outermost caller that is running
        self._backward = False  # a backward pass has begun outside any forward pass
        self._calls: list[tuple[Block, ExitStack]] = []
        self._backward_blocks: dict[int, Block] = {}  # where each backward pass is
        self._ready: set[int] = set()  # chunks to reduce at the next block
        self._last: tuple[bool, Block] | None = None
        self._successors: dict[tuple[bool, Block], Block | None] = {}

        def hook(method: Any) -> Any:  # a function, so that copying a hook does not copy us
            return torch.compiler.disable(lambda *arguments: method(*arguments))

        for module in self._by_module:
            self.handles += [
                module.register_forward_pre_hook(hook(self._before_block), prepend=True),
                module.register_forward_hook(hook(self._after_block), always_call=True),
            ]
        for module in self._callers:
            self.handles += [
                module.register_forward_pre_hook(hook(self._before_forward), prepend=True),
                module.register_forward_hook(hook(self._after_forward)),
                module.register_forward_hook(hook(self._after_failure), always_call=True),
            ]

    def barrier(self, place: int) -> None:
        self._forward, self._backward = None, False
        while self._backward_blocks:  # left by a backward that raised
            self._backward_blocks.popitem()[1].use(-1)
        self._ready.clear()
        self._issue(everything=True)
        super().barrier(place)

    def release(self, keep_edits: bool = True, but: Sequence[Block | None] | None = None) -> None:
        if but is None:
            super().release()
        for block in self._held.idle(but or ()):
            if block.arriving:
                self.conclude()
            self._held.free(block, keep_edits)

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

    def watch_backward(self) -> None:
        super().watch_backward()
        if not self._backward and self._forward is None:
            self._backward = True
            self._begin_pass(BEFORE_BACKWARD, int(self.syncing))

    def _block(self, index: int, chunks: list[Chunk]) -> Block:
        block, params = Block(index, chunks), [p for chunk in chunks for p in chunk.params]
        reading = partial(self._reading, block)
        guards = {plain: guard_class(plain, reading) for plain in set(map(type, params))}
        block.classes = [(p, type(p), guards[type(p)]) for p in params]
        block.use(0)
        return block

    def _script(self, number: int) -> Script:
        if number not in self._scripts:
            limit = 2 * (self.num_blocks + len(self.chunks))
            self._scripts[number] = Script(number < _FORWARD_SCRIPTS, limit)
        return self._scripts[number]

    def _begin_pass(self, urgency: int, number: int) -> None:
        lacks = [self._blocks[index] not in self._held for index in self._script(number).blocks[:2]]
        self._last = None
        self._ask(Request(urgency, script=number, lacks=[*lacks, False, False][:2]))
        self._issue()

    def _end_pass(self, urgency: int, keep: bool) -> None:
        """With `keep`, the last two blocks stay, since the next pass begins with them."""
        path = self._playback.path if self._playback and keep else []
        kept = [self._blocks[step.number] for step in path if step.gathers][-2:]
        self._leave_for(None)
        self.release(but=kept)
        for block in kept:
            self._held.detach(block)
        self.conclude()
        self._issue(everything=True)
        news = self._playback.news(self.peers.everyone) if self._playback else 0
        self.negotiate(
            Request(urgency, reduce=self._unsent() if urgency == AFTER_BACKWARD else (), news=news)
        )

    def _after_negotiation(self, request: Request, outcome: Outcome) -> None:
        super()._after_negotiation(request, outcome)
        if outcome.urgency in (BEFORE_FORWARD, BEFORE_BACKWARD):
            mine = (request.urgency, request.script) == outcome[:2]
            # With `exact`, only asking can tell when a gradient is complete on all ranks.
            learning = mine and not (self.exact and outcome.urgency == BEFORE_BACKWARD)
            in_hand = [not flag for flag in outcome.lacks]
            self._playback = Playback(self._script(outcome.script), in_hand, learning)
            if request.urgency != outcome.urgency:
                self._issue(everything=True)
        elif outcome.urgency in (AFTER_FORWARD, AFTER_BACKWARD) and (playback := self._playback):
            self._playback = None
            playback.script.revise(playback.path, outcome.news, self.peers.everyone)

    def _issue(self, everything: bool = False) -> None:
        """Start the script's steps that are due. Before a negotiation, that must be all."""
        if playback := self._playback:
            playback.following &= not everything
            while due := playback.next_step():
                if (step := due[0]).gathers:
                    self._held.gather(self._blocks[step.number], keep=due[1])
                else:
                    self._ready.discard(step.number)
                    self._reduce(step.number)

    def _follow(self, block: Block, backward: bool, entering: bool) -> bool:
        """Get a block by the script, if that has it."""
        if not (playback := self._playback):
            return False
        last = next((step for step in reversed(playback.path) if step.gathers), None)
        if block.attached and last == Step(True, block.index):
            return playback.following and not (self.exact and backward)
        if backward and not self.exact:
            playback.path += [Step(False, index) for index in sorted(self._ready)]
        playback.path.append(Step(True, block.index))
        if not playback.following or (self.exact and backward) or not playback.move_to(block.index):
            return False
        self._ready.clear()  # what the script does not reduce now waits for the end of the pass
        following = playback.next_block
        beside = last.number if following is None and last else following
        but = [block, None if beside is None else self._blocks[beside]]
        self.release(but=but if entering else but + [b for b in self._held if b.attached])
        self._issue()
        return block in self._held

    def _ask(self, request: Request, ahead: bool = False) -> None:
        try:
            self._issue(everything=True)
            self.negotiate(request, ahead)
        except ZeroError:
            raise
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise ZeroError(
                f"Rank {self.peers.everyone.rank} needs the weights of a block, and another rank "
                "did not answer. At stage 3, a rank that has nothing to run or read must wait in "
                "optimizer.barrier(). full_model_state_dict() gives rank 0 a copy."
            ) from error

    def _enter(self, block: Block, backward: bool) -> None:
        """Free the blocks before, start reducing their gradients, and prefetch the next."""
        here = backward, block
        if backward and here == self._last and block.attached:
            return
        self.conclude()
        self._leave_for(block if self._last and self._last[0] == backward else None)
        self._last = here
        if not self._follow(block, backward, entering=True):
            beside = block.index + (-1 if backward else 1)
            guess = self._blocks[beside] if 0 <= beside < self.num_blocks else None
            following = self._successors.get(here, guess)
            self.release(but=(block, following))
            self._issue(everything=True)
            wanted = [b.index for b in (block, following) if b is not None and b not in self._held]
            # With its weights prefetched, a rank need not wait: it asks again as the pass ends.
            ahead = block in self._held and (backward or self._forward is not None)
            self._ask(Request(NOW, 0, self._take_ready() if backward else (), wanted), ahead)
        self._held.attach(block)

    def _leave_for(self, block: Block | None) -> None:
        if self._last is not None:
            self._successors[self._last], self._last = block, None

    def _fetch(self, block: Block) -> None:
        if block.attached:
            return
        self.conclude()
        if self._forward is None and not self._backward:
            # Even for a block that is held: ranks may hold different ones, and must ask alike.
            self._ask(Request(NOW, gather=[block.index]))
        elif not self._follow(block, _in_backward(), entering=False) and block not in self._held:
            self._ask(Request(NOW, gather=[block.index]))
        self._held.attach(block)

    def _serve_blocks(self, blocks: Sequence[int], mine: Sequence[int]) -> None:
        for index in blocks:
            self._held.gather(self._blocks[index], keep=index in mine)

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

    def _before_forward(self, module: nn.Module, args: Any) -> None:
        if self._forward is None and module in self._callers and not _in_backward():
            self._forward, self._backward = module, False
            number = _FORWARD_SCRIPTS + 2 * self._callers[module] + torch.is_grad_enabled()
            self._begin_pass(BEFORE_FORWARD, number)

    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        if module is self._forward and not _in_backward():
            self._forward = None
            self._end_pass(AFTER_FORWARD, keep=torch.is_grad_enabled())

    def _after_failure(self, module: nn.Module, args: Any, output: Any) -> None:
        if module is self._forward and not _in_backward():
            self._forward = None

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
        if not block.attached and (self._forward is not None or _in_backward()):
            self.release(but=[held for held in self._held if not held.attached])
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

    def _unsent(self) -> list[int]:
        return [index for index, arrived in enumerate(self._arrived) if arrived]

    def _after_backward(self) -> None:
        if self._forward is not None and not self._unsent():
            return self._leave_for(None)  # `autograd.grad` within a forward pass, which goes on
        self._backward = False
        self._ready.clear()
        self._end_pass(AFTER_BACKWARD, keep=True)
        self.drain()


def _in_backward() -> bool:
    return backward_id() != -1
