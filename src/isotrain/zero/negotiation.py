"""How ranks come to exchange the same things in the same order, whatever each of them does.

Each rank says how urgent it is and which chunks it wants exchanged, and all serve the most urgent
requests. A rank that has got further (to `step`, say) keeps serving until the others arrive.
A reduction takes whatever gradient a rank has, zeros included, so serving one is always correct.

For example, rank 0 runs a backward pass, and rank 1 has none to run and calls `step`:

    rank 0 requests (NOW, reduce all chunks)    rank 1 requests (BARRIER, at the step)
    NOW is more urgent, so both reduce all chunks. Rank 1 sends zeros, and requests again.
    rank 0 requests (BARRIER, at the step)      rank 1 requests (BARRIER, at the step)
    They are equally urgent and in the same place, so both step.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .chunk import Chunk
from .errors import ZeroError
from .peers import Peers

# Urgencies, lowest first. Only stage 3 has the four in the middle.
BARRIER, BEFORE_BACKWARD, BEFORE_FORWARD, AFTER_BACKWARD, AFTER_FORWARD, NOW = range(1, 7)
# At a barrier, all ranks must be in the same place.
UPDATE, COLLECT, REFRESH, READ, JOIN = range(5)
PLACES = ["the optimizer's step", "a state dict or checkpoint", "a refresh"]
PLACES += ["a use of the gradients' values", "the optimizer's barrier"]
_SCRIPTS = 2**24  # a script's number travels below the urgency, so the most urgent ranks choose it


class Request(NamedTuple):
    urgency: int
    place: int = 0
    reduce: Sequence[int] = ()  # chunks
    gather: Sequence[int] = ()  # blocks
    script: int = 0  # before a pass: the one to follow
    lacks: Sequence[bool] = (False, False)  # and whether its first two blocks must be gathered
    news: int = 0  # after a pass: see `Playback.news`


class Outcome(NamedTuple):
    """The highest of what the ranks said."""

    urgency: int
    script: int
    disagreed: int
    news: int
    lacks: list[int]


class Negotiation(ABC):
    chunks: list[Chunk]
    peers: Peers
    exact: bool
    agreed: bool
    num_blocks = 0
    _order: list[int]  # of the chunks' reductions
    _pending: tuple[Request, Callable[[], Tensor], bool] | None = None

    def negotiate(self, request: Request, ahead: bool = False) -> None:
        """Serve the ranks that are more urgent, then be served along with the equally urgent.

        Messages on gloo match by tag, in any order. So there a rank may start what it requests and
        go `ahead`, as long as it calls `conclude` before it waits for any of that.
        """
        self.conclude()
        ahead &= not self.peers.native
        self._pending = request, self._announce(request), ahead
        if not ahead:
            return self.conclude()
        self._serve_blocks(request.gather, request.gather)
        if not self.exact:  # only the answer tells which gradients are complete on all ranks
            self._make_room(request.reduce)
            for index in request.reduce:
                self._reduce(index, make_room=False)

    def conclude(self) -> None:
        while self._pending is not None:
            (request, answer, ahead), self._pending = self._pending, None
            code, highest, lowest, disagreed, news, first, second, *flags = answer().tolist()
            top, script = divmod(code, _SCRIPTS)
            split = len(self.chunks) + self.num_blocks
            flags, incomplete = flags[:split], {i for i, flag in enumerate(flags[split:]) if flag}
            done = request if ahead else Request(top)
            blocks = [i for i, flag in enumerate(flags[len(self.chunks) :]) if flag]
            self._serve_blocks([i for i in blocks if i not in done.gather], request.gather)
            wanted = {i for i, flag in enumerate(flags[: len(self.chunks)]) if flag == top}
            if wanted := wanted.difference(incomplete if self.exact else done.reduce):
                usual = [index for index in self._order if index in wanted]
                for index in usual + sorted(wanted.difference(usual)):
                    self._reduce(index, make_room=self.exact or not ahead)
            self._after_negotiation(request, Outcome(top, script, disagreed, news, [first, second]))
            if top != request.urgency:
                request = request._replace(gather=())
                self._pending = request, self._announce(request), False
            elif top == BARRIER and highest != -lowest:
                other = PLACES[-lowest if request.place == highest else highest]
                raise ZeroError(
                    f"Rank {self.peers.everyone.rank} reached {PLACES[request.place]} while "
                    f"another rank reached {other}. All ranks must make the same calls."
                )

    def _announce(self, request: Request) -> Callable[[], Tensor]:
        code = request.urgency * _SCRIPTS + request.script
        head = [code, request.place, -request.place, not self.agreed, request.news, *request.lacks]
        message = array("i", head)
        message.frombytes(bytes(message.itemsize * (len(self.chunks) + self.num_blocks)))
        for index in [*request.reduce, *(len(self.chunks) + block for block in request.gather)]:
            message[len(head) + index] = request.urgency
        if self.exact:  # a rank that is within its pass holds back all chunks but those it names
            complete, within = set(request.reduce), request.urgency > AFTER_BACKWARD
            message.extend(within and i not in complete for i in range(len(self.chunks)))
        return self.peers.everyone.maximum(torch.frombuffer(message, dtype=torch.int32))

    def _serve_blocks(self, blocks: Sequence[int], mine: Sequence[int]) -> None:
        """Take part in gathering blocks. Only stage 3 has any."""

    @abstractmethod
    def _after_negotiation(self, request: Request, outcome: Outcome) -> None:
        """On every rank, whether or not its own request was served."""

    @abstractmethod
    def _make_room(self, indices: Sequence[int]) -> None:
        """Wait for earlier reductions, until those of these chunks may start."""

    @abstractmethod
    def _reduce(self, index: int, make_room: bool = True) -> None: ...
