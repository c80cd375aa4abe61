"""Reduce gradients during backward, in an order that is the same on all ranks: see negotiation.py.

With `exact`, a chunk travels once in each backward pass, when its gradient is complete on every
rank, and its owner adds the ranks' gradients in rank order. They are summed and not averaged.

Ranks agree on which parameters had a gradient at the step or, with a `listener`, after each pass.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from .backward import BackwardWatcher, Listener, weakly
from .chunk import Chunk
from .errors import ZeroError
from .negotiation import BARRIER, NOW, READ, UPDATE, Negotiation, Outcome, Request
from .overlap import Arrivals
from .peers import Peers, Transfer
from .plan import ChunkPlan
from .pool import Pool
from .shard import Shard
from .torch_internals import without_subclass_dispatch

NEVER = 2**31 - 1  # the arrival of a chunk whose gradient was not complete
# A flag in `used` is 0 or 1 once agreed. Until then the highest of any rank counts.
CLEARED, FRESH = 2, 3
_AGREED = bytes([0, 1, 0, 1]).ljust(256)


class Reducer(Negotiation, BackwardWatcher):
    """Stages 1 and 2. Each backward pass is one round over all chunks, in the agreed order."""

    end_of_pass = NOW  # the urgency of a pass's last negotiation

    def __init__(
        self,
        chunks: list[Chunk],
        stepped: set[int],
        plan: ChunkPlan,
        peers: Peers,
        exact: bool = False,
    ):
        self.chunks, self.peers, self.stage = chunks, peers, plan.stage
        self.pool = Pool(peers.device, plan.memory(peers.rank).pooled, plan.anchor_bytes)
        self.syncing = True
        self.exact, self.divisor = exact, 1 if exact else peers.size
        self.discarding = False  # this rank's passes only keep it in step with the others
        self.passes = 0  # backward passes that gave gradients; counted only if `exact`
        self.scale: Tensor | float = 1.0  # unscaling and clipping, not yet applied
        self.used = [bytearray(len(chunk.params)) for chunk in chunks]  # had a gradient
        self.agreed = True  # `used` and the order are the same on all ranks
        self.handles: list[Any] = []
        self.had_grad = self.used  # at the last step
        self.listener: Listener | None = None
        self.arrivals: Arrivals | None = None  # if the gather after a step is overlapped

        self._window = plan.window_bytes
        self._moving: deque[tuple[Chunk, Tensor, Transfer]] = deque()
        self._moving_bytes = 0
        self._reduced: set[int] = set()  # since the replicas' gradients were last averaged
        self.stepped = [i for i, c in enumerate(chunks) if any(id(p) in stepped for p in c.params)]
        self._order = [i for i in reversed(self.stepped) if chunks[i].spec.trainable]
        self._order = self.stepped[::-1] if exact else self._order
        self._sent: set[int] | None = None
        self._expected = [len(chunk.params) for chunk in chunks]
        self._arrived: list[set[int]] = [set() for _ in chunks]
        self._arrival: dict[int, int] = {}
        self._queue: deque[int] = deque()
        self._round: Callable[[], Tensor] | None = None
        self._agreement: Callable[[], Tensor] | None = None
        self._tasks: set[int] = set()
        for index in self.stepped:
            for p in chunks[index].params:
                if id(p) in stepped and (p.is_floating_point() or p.is_complex()):
                    trainable = p.requires_grad  # it may be unfrozen later
                    hook = weakly(self._on_gradient, index)
                    self.handles.append(p.requires_grad_().register_post_accumulate_grad_hook(hook))
                    p.requires_grad_(trainable)

    def barrier(self, place: int) -> None:
        """Wait for all ranks. Afterwards every gradient, however late, is in its shard."""
        self.release()
        self.finish_round()
        self._tasks.clear()
        self._sent = None
        shown = self.listener.unchanged() if self.listener else ()
        with without_subclass_dispatch():
            others = (index for index in self.stepped if index not in shown)
            late = [i for i in others if any(map(_has_grad, self.chunks[i].params))]
        self.negotiate(Request(BARRIER, place, late))
        self.drain()
        if place in (UPDATE, READ) and self.peers.everyone is not self.peers:
            # A mean, unlike a sum, can be taken again after further passes.
            self.peers.average_replicas([self.chunks[i].gradient() for i in sorted(self._reduced)])
            self._reduced.clear()
        if self.listener:
            self.agree()
            self.listener.show()

    def agree(self) -> None:
        """Share which parameters were used, and adopt the order in which chunks got ready."""
        if not self.agreed:
            self._adopt(self._propose())

    def _propose(self) -> Callable[[], Tensor]:
        message = array("i", [-1] * len(self.chunks))
        self._count_expected()
        for index in self.stepped:
            # A frozen chunk keeps its turn if `exact`, or its first gradients would come late.
            if self._expected[index] or self.exact:
                message[index] = self._arrival.get(index, NEVER)
        message.extend(iter(b"".join(self.used)))
        return self.peers.everyone.maximum(torch.frombuffer(message, dtype=torch.int32))

    def _adopt(self, agreement: Callable[[], Tensor]) -> None:
        answer = agreement().tolist()
        active = (index for index in reversed(self.stepped) if answer[index] >= 0)
        self._order = sorted(active, key=answer.__getitem__)
        start = len(self.chunks)
        for flags in self.used:
            flags[:] = bytes(answer[start : start + len(flags)]).translate(_AGREED)
            start += len(flags)
        self._arrival.clear()
        self.agreed = True

    @torch.no_grad()
    def gradient_shards(self) -> list[Shard]:
        """Views of this rank's part of each gradient: the sum over ranks, with no scale applied."""
        self.barrier(UPDATE)
        self.agree()
        shards = []
        for chunk, used in zip(self.chunks, self.used, strict=True):
            for piece in (piece for piece in chunk.spec.pieces(chunk.rank) if used[piece.slot]):
                slot, values = chunk.spec.slots[piece.slot], chunk.cut(chunk.gradient(), piece)
                shards.append(
                    Shard(slot.name, slot.shape, piece.offset, values, False, chunk.replica)
                )
        return shards

    def clear(self) -> None:
        """Drop the reduced gradients, remembering which parameters had one."""
        self.finish_round()
        self.scale = 1.0
        self.had_grad, self.used = self.used, [bytearray(len(flags)) for flags in self.used]
        for chunk, arrived in zip(self.chunks, self._arrived, strict=True):
            chunk.grad = None
            arrived.clear()
        self.pool.end_update()

    def zero_grad(self, set_to_none: bool) -> None:
        if self.listener and not set_to_none:
            self.listener.hide()
        stepped = self.had_grad
        self.clear()
        if not set_to_none:  # as in plain torch, a gradient of zero is still stepped
            for flags, before, now in zip(self.used, stepped, self.had_grad, strict=True):
                flags[:] = [b != CLEARED and bool(a or b) for a, b in zip(before, now, strict=True)]
        self.had_grad, self.agreed = self.used, False
        with without_subclass_dispatch():
            for p in (p for index in self.stepped for p in self.chunks[index].params):
                if set_to_none:
                    p.grad = None
                elif p.grad is not None:
                    p.grad = p.grad.detach().zero_()
        if self.listener:
            self.listener.forget() if set_to_none else self.listener.show()

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        self.discarding = True
        try:
            yield
        finally:
            self.discarding = False

    @torch.no_grad()
    def keep_edits(self, undo: ExitStack | None = None) -> None:
        """Bring what the user wrote to the model's parameters into the shards.

        With `undo`, the edits may be a swap: once it has closed, swapping back loses nothing.
        """
        self.release()
        for chunk in self.chunks:
            if chunk.resident:
                chunk.keep_edits(undo)
            chunk.update_master(for_now=undo is not None)

    def check_published(self) -> None:
        for chunk in self.chunks:
            if chunk.unpublished and (self.peers.size > 1 or chunk.master is not chunk.own):
                raise ZeroError(
                    "The optimizer's shards were written outside its step(), and the model lacks "
                    "that. Call optimizer.refresh() after writing, or put a wrapper inside: "
                    "ZeroOptimizer(model, lambda params: Wrapper(AdamW(params)))."
                )

    def finish_round(self) -> None:
        self.conclude()
        self._send_queued(everything=True)
        self.drain()
        if self._round is not None:
            answer, self._round = self._round, None
            answer()
        if self._agreement is not None:
            answer, self._agreement = self._agreement, None
            self._adopt(answer)

    def drain(self, down_to: int = -1) -> None:
        while self._moving and self._moving_bytes > down_to:
            chunk, flat, transfer = self._moving.popleft()
            self._moving_bytes -= chunk.spec.nbytes
            if self.exact:
                chunk.add_in_order(transfer.wait())
            else:
                in_place = self.stage == 1 and flat.dtype == chunk.spec.dtype
                chunk.add_gradient(flat, transfer.wait(), in_place)

    def apply_scale(self, factor: float = 1.0) -> None:
        scale, self.scale = self.scale * factor, 1.0
        if isinstance(scale, Tensor) or scale != 1.0:
            for chunk in self.chunks:
                if chunk.grad is not None:
                    chunk.grad *= scale

    def release(self, keep_edits: bool = True) -> None:
        """Wait for the weights that are on their way. Stage 3 also frees its idle blocks."""
        if self.arrivals:
            self.arrivals.wait()

    def give_up(self, claimed: set[int]) -> None:
        """Make the frozen chunks that hold these parameters plain again. Only stage 3 has any."""

    def steps_any(self, claimed: set[int]) -> bool:
        return any(id(p) in claimed for index in self.stepped for p in self.chunks[index].params)

    def unhook(self) -> None:
        self.release()
        if self.listener:
            self.listener.hide()
            self.listener = None
        for handle in self.handles:
            handle.remove()

    def _after_negotiation(self, request: Request, outcome: Outcome) -> None:
        if outcome.urgency == BARRIER:
            self.agreed = not outcome.disagreed and self.agreed
        elif self.listener and outcome.urgency == self.end_of_pass:
            self._adopt(self._propose())

    def _make_room(self, indices: Sequence[int]) -> None:
        self.drain(self._window - sum(self.chunks[index].spec.nbytes for index in indices))

    def _reduce(self, index: int, make_room: bool = True) -> None:
        chunk = self.chunks[index]
        if self.listener:
            self.listener.hide(index)
        self.apply_scale()  # a backward after clipping adds to the clipped gradient
        if make_room:
            self._make_room([index])
        with without_subclass_dispatch():
            used = self.used[index]
            used[:] = [
                f if p.grad is None else FRESH for f, p in zip(used, chunk.params, strict=True)
            ]
            if self.peers.size == 1 and chunk.grad is not None:
                self.drain()
                chunk.add_own_gradient()
            else:
                self._send(chunk, chunk.take_gradient())
        if self._sent is not None:
            self._sent.add(index)
        self._arrived[index].clear()
        self._reduced.add(index)
        self.agreed = False

    def _send(self, chunk: Chunk, flat: Tensor) -> None:
        self.pool.notice(flat)
        if self.peers.native and self.peers.size > 1 and not self.exact:
            flat = flat.to(chunk.spec.master_dtype)  # NCCL would round to 16 bits at every rank
        send = self.peers.exchange if self.exact else self.peers.reduce
        self._moving.append((chunk, flat, send(flat, chunk.spec, self.pool)))
        self._moving_bytes += chunk.spec.nbytes

    def _on_gradient(self, index: int, parameter: Tensor) -> None:
        if self.listener and self.listener.waiting:
            self.listener.begin(parameter)
        if self.exact:
            self._admit(index, parameter)
        if self.syncing or self.exact:
            self.watch_backward()
            self._arrived[index].add(id(parameter))
            self._advance(index)

    def _admit(self, index: int, parameter: Tensor) -> None:
        if self._sent is None:  # the pass's first gradient
            self._sent, self.passes = set(), self.passes + 1
            self._count_expected()
        if index in self._sent:
            chunk = self.chunks[index]
            slot = chunk.spec.slots[list(map(id, chunk.params)).index(id(parameter))]
            raise ZeroError(
                f"{slot.name} got a second gradient in one backward pass, which `exact` cannot "
                "add in order. Reentrant checkpointing does that: pass use_reentrant=False."
            )
        if self.discarding:
            parameter.grad = None

    def _count_expected(self) -> None:
        with without_subclass_dispatch():
            for index in self.stepped:
                self._expected[index] = sum(p.requires_grad for p in self.chunks[index].params)

    def _is_ready(self, index: int) -> bool:
        return len(self._arrived[index]) >= max(self._expected[index], 1)

    def _advance(self, index: int) -> None:
        if self._round is None:
            # Every rank that is in backward asks to reduce all chunks in this same order, and the
            # others serve that. So the reductions can start before the answer has come.
            self._round = self._announce(Request(NOW, reduce=self._order))
            self._queue = deque(self._order)
        if self._is_ready(index):
            self._arrival.setdefault(index, len(self._arrival))
            self._send_queued()

    def _send_queued(self, everything: bool = False) -> None:
        while self._queue and (everything or self._is_ready(self._queue[0])):
            self._reduce(self._queue.popleft())
        # Sent with the last chunk, this never keeps a rank waiting longer than that chunk does.
        if self.listener and self._round and not self._queue and not self._agreement:
            self._agreement = self._propose()

    def _after_backward(self) -> None:
        self.finish_round()


def _has_grad(parameter: Tensor) -> bool:
    return parameter.grad is not None
