"""The exchanges that passes of one kind need at stage 3, in their order.

All ranks hold the same script, and each issues all of it in every such pass. So they need not ask
each other at every block. For example, with the script "gather 0, gather 1, gather 2":

    rank 0 runs blocks 0, 1, 2    It issues each gather one block early.
    rank 1 runs blocks 0, 2       It sends its share of block 1 on the way, and drops what arrives.
    rank 2 runs blocks 0, 2, 1    The script has no block 1 left, so it issues the rest and asks.
                                  The others serve that when their pass ends.

Afterwards they take in rank 2's path, and the script is "0, 1, 2, 1".
"""

from array import array
from collections import deque
from difflib import SequenceMatcher
from typing import NamedTuple

import torch

from .peers import Peers

UNUSED_PASSES = 32  # passes after which a step that no rank has needed is dropped


class Step(NamedTuple):
    gathers: bool  # a block; otherwise it reduces a chunk
    number: int


class Script:
    def __init__(self, backward: bool, limit: int) -> None:
        """`limit` keeps a model whose path never repeats from growing a script without end."""
        self.steps: list[Step] = []  # in the order in which a pass needs them
        self.blocks: list[int] = []  # those of the gathers
        self._needed: list[bool] = []  # by this rank, lately
        self._backward, self._limit, self._passes = backward, limit, 0

    def covers(self, path: list[Step]) -> bool:
        """Whether a path only leaves steps out. Those that it takes count as needed."""
        position = 0
        for step in path:
            try:
                position = self.steps.index(step, position) + 1
            except ValueError:
                return False
            self._needed[position - 1] = True
        return True

    def revise(self, path: list[Step], news: int, peers: Peers) -> None:
        """After a pass, on all ranks. `news` is the highest `Playback.news` of any."""
        self._passes += 1
        if prune := self._passes % UNUSED_PASSES == 0 and bool(self.steps):
            needed = _highest(list(map(int, self._needed)), peers)
            self.steps = [step for step, flag in zip(self.steps, needed, strict=True) if flag]
            self._needed = [False] * len(self.steps)
        if news:
            length, source = divmod(news, peers.size)
            mine = [2 * step.number + step.gathers for step in path]
            codes = _highest(mine if source == peers.rank else [0] * length, peers)
            self._take_in([Step(bool(code % 2), code // 2) for code in codes])
        if prune or news:
            self.blocks = [step.number for step in self.steps if step.gathers]

    def _take_in(self, path: list[Step]) -> None:
        old, merged = list(zip(self.steps, self._needed, strict=True)), []
        matcher = SequenceMatcher(None, self.steps, path, autojunk=False)
        for tag, a, b, c, d in matcher.get_opcodes():
            parts = [[] if tag == "equal" else old[a:b], [(step, True) for step in path[c:d]]]
            # Nothing tells which of the two comes first, so the order of the blocks decides.
            parts.sort(key=lambda part: max(part, default=()), reverse=self._backward)
            merged += parts[0] + parts[1]
        if len(merged) > max(self._limit, 2 * len(path)):
            merged = [(step, True) for step in path]
        self.steps, self._needed = [step for step, _ in merged], [flag for _, flag in merged]


class Playback:
    """One rank's way through a script, in one pass."""

    def __init__(self, script: Script, in_hand: list[bool], learning: bool) -> None:
        """`in_hand` says which of the first blocks all ranks still hold from the pass before."""
        self.script, self.learning = script, learning
        self.path: list[Step] = []  # what this rank has needed
        self.following = True  # until the rest is issued
        self._position = -1  # in the script's blocks
        self._queue: deque[tuple[int, Step]] = deque()  # each step with the position it is due at
        place, waiting = 0, []
        for step in script.steps:
            if not step.gathers:
                waiting.append(step)
                continue
            self._queue += [(place, reduction) for reduction in waiting]
            waiting.clear()
            if place >= len(in_hand) or not in_hand[place]:
                self._queue.append((place - 1, step))
            place += 1
        self._queue += [(place, reduction) for reduction in waiting]
        # A prefetch goes first, since the pass will soon wait for it.
        self._queue = deque(sorted(self._queue, key=lambda item: (item[0], not item[1].gathers)))

    @property
    def next_block(self) -> int | None:
        blocks = self.script.blocks
        return blocks[self._position + 1] if self._position + 1 < len(blocks) else None

    def move_to(self, block: int) -> bool:
        """False if the rest of the script lacks it."""
        try:
            self._position = self.script.blocks.index(block, self._position + 1)
        except ValueError:
            return False
        return True

    def next_step(self) -> tuple[Step, bool] | None:
        """A step that is due, and whether it gathers the current or the next block."""
        if not self._queue or (self.following and self._queue[0][0] > self._position):
            return None
        due, step = self._queue.popleft()
        return step, self.following and due >= self._position - 1

    def news(self, peers: Peers) -> int:
        """0, or if the script lacks this rank's path, its length and the rank in one number."""
        if not self.learning or self.script.covers(self.path):
            return 0
        return len(self.path) * peers.size + peers.rank


def _highest(numbers: list[int], peers: Peers) -> list[int]:
    return peers.maximum(torch.frombuffer(array("i", numbers), dtype=torch.int32))().tolist()
