"""FSDP would hang, or hand one block another's weights, if ranks took different paths.

Asking the others at every block would cost a round between hosts each. So a forward pass is checked
against the last one of its kind, and ranks compare only at its end. A rank that leaves that path
first takes part in the gathers that the others still expect, and from then on asks at every block.
"""

import contextlib
from typing import Any

import torch
import torch.distributed as dist

from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from isotrain.zero.torch_internals import backward_id

END = "none"


class BlockOrder:
    def __init__(self, units: dict[str, Any], ranks: Ranks) -> None:
        """The root's path is empty."""
        self._units, self._ranks = units, ranks
        self._names = [END, "root", *filter(None, units)]
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._known: dict[bool, list[str]] = {}  # with and without gradients
        self._expected: list[str] = []
        self._path: list[str] = []
        self._running = False  # this rank is in a forward pass or a hook, as far as the others know

    def begin(self, *_: Any) -> None:
        if backward_id() == -1:
            self._expected, self._path = self._known.get(torch.is_grad_enabled(), []), []
            self._running = True

    def begin_hook(self) -> None:
        self._running = True

    def rejoin(self) -> None:
        """After an error, tell the other ranks that this one has left, so that they leave too."""
        if self._running:
            with contextlib.suppress(UserError):
                self.agree(END)

    def enter(self, block: str, *_: Any) -> None:
        if backward_id() == -1:  # a recomputation repeats what was checked
            position = len(self._path)
            if self._expected[position : position + 1] != [block]:
                self.agree(block)
            self._path.append(block)

    def end(self, *_: Any) -> None:
        if backward_id() == -1:
            self.agree(END)
            self._known[torch.is_grad_enabled()], self._path = self._path, []

    def agree(self, block: str) -> None:
        """Raise unless all ranks have come to this block by the same path."""
        expected, self._expected = self._expected, []
        self._running = block != END
        if self._ranks.size == 1:
            return
        position = len(self._path) if expected else 0
        for name in expected[position:]:
            self._units[name].unshard()
            self._units[name].reshard()
        code = position * len(self._names) + self._numbers[block]
        codes = torch.tensor([code, -code])
        dist.all_reduce(codes, dist.ReduceOp.MAX, self._ranks.group)
        (late, other), (early, first) = (divmod(abs(n), len(self._names)) for n in codes.tolist())
        if (late, other) != (early, first):
            blocks = self._names[first], self._names[other] if late == early else expected[early]
            self._running = False
            raise UserError(
                f"Ranks ran different blocks ({' and '.join(sorted(blocks))}). "
                "Use sharding=zero or ddp."
            )
