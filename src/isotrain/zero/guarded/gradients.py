"""Let a plain loop test, clear, scale and clip `parameter.grad` while the gradient is sharded.

After each backward pass, a parameter with a gradient on any rank gets a `Placeholder`, and so does
its shard. Nothing runs when the loop clears one: the next pass or barrier finds it missing, and
drops this rank's part of that gradient.
"""

import sys
from collections.abc import Iterable
from operator import attrgetter, is_
from typing import Any, NamedTuple
from weakref import proxy, ref

import torch
from torch import Tensor

from ..backward import weakly
from ..errors import ZeroError
from ..negotiation import READ
from ..reducer import CLEARED, FRESH, Reducer
from ..torch_internals import without_subclass_dispatch
from .placeholder import Placeholder

_grad = attrgetter("grad")
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"  # GradScaler's
_ELEMENTWISE = {"mul_", "div_", "__idiv__", "__itruediv__", "clamp_", "clip_"}
_ELEMENTWISE |= {"__imul__", "clamp_min_", "clamp_max_"}
_NORM_DEFAULTS = {"dim": None, "keepdim": False, "dtype": None, "out": None}


class Shown(NamedTuple):
    used: bytes  # the chunk's flags at the time
    grads: list[Any]  # what each of its holders was given
    hides_local: bool


class Gradients:
    def __init__(self, reducer: Reducer) -> None:
        self.waiting = True
        self._reducer: Reducer = proxy(reducer)
        self._holders: dict[int, list[Tensor]] = {}  # a chunk's parameters, then its shards
        self._placeholders: dict[int, list[Any]] = {}  # one for each holder
        self._shown: dict[int, Shown] = {}
        self._early: set[int] = set()  # parameters that have been the first of a pass
        self._settled = False
        self._norms: dict[float, dict[int, Tensor]] = {}  # by order and chunk

    def __del__(self) -> None:
        """The model may go on under a plain optimizer."""
        for index in self._shown:
            for holder in self._holders[index]:
                if type(holder.grad) is Placeholder and holder.grad.owner() is None:
                    holder.grad = None

    def begin(self, parameter: Tensor) -> None:
        """Make way for autograd. It copies a gradient that it has to add to a placeholder."""
        self._before_gradient()
        if id(parameter) not in self._early:  # so next time, be there before it does
            self._early.add(id(parameter))
            self._reducer.handles.append(parameter.register_hook(weakly(self._before_gradient)))

    def show(self) -> None:
        self.waiting, self._settled = True, False
        with without_subclass_dispatch():
            for index in self._reducer.stepped:
                if index not in self._shown or self._shown[index].used != self._reducer.used[index]:
                    self.hide(index)
                    self._show(index)

    def unchanged(self) -> set[int]:
        """Take note of what the loop did. Returns the chunks that have nothing left to reduce."""
        with without_subclass_dispatch():
            for index in [index for index in self._shown if not self._is_intact(index)]:
                self.hide(index)
        return set(self._shown)

    def hide(self, index: int | None = None) -> None:
        """Give a chunk's parameters, or all, their local gradients back."""
        if index is None:
            for each in list(self._shown):
                self.hide(each)
        elif index in self._shown:
            with without_subclass_dispatch():
                if self._is_intact(index):
                    del self._shown[index]
                    for holder in self._holders[index]:
                        holder.grad = None
                else:
                    self._drop(index, self._uncover(index))
                self._retire(index)

    def forget(self) -> None:
        """After all the parameters' gradients were set to None."""
        for index in list(self._shown):
            if self._shown[index].hides_local:
                self._uncover(index)
            self._shown.pop(index, None)
            for _, shard in self._reducer.chunks[index].shards:
                shard.values.grad = None
            self._retire(index)
        self.waiting = True

    def is_live(self, placeholder: Placeholder) -> bool:
        index, slot = placeholder.place
        return self._reducer.used[index][slot] not in (0, CLEARED)

    @torch.no_grad()
    def use(self, name: str, func: Any, args: Any, kwargs: dict) -> Any:
        """Do an operation on placeholders, if it can be done on the shards."""
        first, *rest = args or [None]
        grads = first if isinstance(first, list | tuple) else [first]
        if not all(type(grad) is Placeholder and grad.owner() for grad in grads):
            return NotImplemented
        owners = [(grad.owner(), grad) for grad in grads]
        method = name.removeprefix("_foreach_")
        if method == "zero_":
            for owner, grad in owners:
                owner.zero(grad)
            return first
        if method in ("linalg_vector_norm", "norm"):
            given = rest[0] if rest else kwargs.get("ord", kwargs.get("p", 2))
            order = 2.0 if given in ("fro", None) else 0.0 if given == "nuc" else float(given)
            options = (k for k in kwargs.keys() - {"ord", "p"} if kwargs[k] != _NORM_DEFAULTS[k])
            if order <= 0 or rest[1:] or any(options) or any(g.of_shard for g in grads):
                return NotImplemented
            norms = [owner.norm(grad, order) for owner, grad in owners]
            return norms if grads is first else norms[0]
        if name == _UNSCALE:
            found, inverse = rest
            parts = [part for grad in grads if (part := self.part(grad)) is not None]
            peers = self._reducer.peers
            overflow = torch.zeros((), device=peers.device)
            func(parts, overflow, inverse.to(peers.device))
            return found.copy_(torch.maximum(found, peers.sum(overflow).to(found).sign()))
        operands = [*rest, *kwargs.values()]
        if method not in _ELEMENTWISE or not all(map(_is_number, operands)):
            return NotImplemented
        for owner, grad in owners:
            if (part := owner.part(grad, scaled=method.startswith("cl"))) is not None:
                factor = owner.divisor if method.startswith("cl") else 1
                given = [_operand(value, factor, part) for value in operands]
                named = dict(zip(kwargs, given[len(rest) :], strict=True))
                getattr(part, method)(*given[: len(rest)], **named)
        return first

    @property
    def divisor(self) -> int:
        return self._reducer.divisor

    def zero(self, placeholder: Placeholder) -> None:
        """As in plain torch, a gradient of zero is still stepped."""
        index, slot = placeholder.place
        self._placeholders[index][slot].local = None
        self._drop(index, {slot}, FRESH)
        if shown := self._shown.get(index):
            self._shown[index] = shown._replace(used=bytes(self._reducer.used[index]))

    def added_to(self, placeholder: Placeholder) -> None:
        index = placeholder.place[0]
        if shown := self._shown.get(index):
            self._shown[index] = shown._replace(hides_local=True)

    def part(self, placeholder: Placeholder, scaled: bool = False) -> Tensor | None:
        """This rank's part of the sum over ranks, to be written."""
        self._settle(placeholder)
        self._norms.clear()
        if scaled:
            self._reducer.apply_scale()
        chunk = self._reducer.chunks[placeholder.place[0]]
        piece = chunk.spec.piece(placeholder.place[1], chunk.rank)
        return chunk.cut(chunk.gradient(), piece) if piece else None

    def norm(self, placeholder: Placeholder, order: float) -> Tensor:
        """The first call finds every parameter's, in one exchange."""
        self._settled &= order in self._norms  # a rank that asks alone gets an error from it
        self._settle(placeholder)
        reducer, peers = self._reducer, self._reducer.peers
        if order not in self._norms:
            wide = any(c.spec.dtype in (torch.double, torch.cdouble) for c in reducer.chunks)
            sizes = [len(chunk.params) for chunk in reducer.chunks]
            dtype = torch.double if wide else torch.float
            table = torch.zeros(peers.size, sum(sizes), dtype=dtype, device=peers.device)
            for chunk, row in zip(reducer.chunks, table[peers.rank].split(sizes), strict=True):
                for piece, _ in chunk.shards if chunk.grad is not None else ():
                    if piece.numel:
                        values = chunk.cut(chunk.gradient(), piece)
                        row[piece.slot] = torch.linalg.vector_norm(values, order)
            norms = torch.linalg.vector_norm(peers.sum(table), order, dim=0)
            self._norms[order] = dict(
                enumerate((norms * reducer.scale / self.divisor).split(sizes))
            )
        index, slot = placeholder.place
        return self._norms[order][index][slot].clone()

    def _settle(self, placeholder: Placeholder) -> None:
        """Before the first use of values, finish all reductions and see that all ranks are here."""
        if not self.is_live(placeholder):
            raise placeholder.refusal()
        if self._settled:
            return
        reducer = self._reducer
        before = self._covered()
        reducer.barrier(READ)
        if missed := self._covered() - before:
            raise ZeroError(
                f"The gradient of {min(missed)} was not reduced on all ranks when the loop began "
                "to use the others. Use optimizer.clip_grad_norm_ or optimizer.full_gradient."
            )
        self._settled = True
        self._norms.clear()

    def _covered(self) -> set[str]:
        """The parameters whose `grad` is a placeholder."""
        with without_subclass_dispatch():
            chunks = (self._reducer.chunks[index] for index in self._shown)
            return {p.grad.label for c in chunks for p in c.params if type(p.grad) is Placeholder}

    def _before_gradient(self, _: object = None) -> None:
        if not self.waiting:
            return
        self._reducer.check_published()
        self.waiting = self._settled = False
        if self._shown:
            self._reducer.watch_backward()
            self.hide()

    def _show(self, index: int) -> None:
        reducer = self._reducer
        chunk, used = reducer.chunks[index], reducer.used[index]
        local = {i: p.grad for i, p in enumerate(chunk.params) if p.grad is not None}
        for slot in local if reducer.syncing else ():  # under no_sync they stay in sight, as in DDP
            used[slot], reducer.agreed = FRESH, False
        if not any(used):
            return
        if index not in self._holders:
            chunk.thaw()
            self._holders[index] = [*chunk.params, *(shard.values for _, shard in chunk.shards)]
            self._placeholders[index] = [
                self._new(index, n) for n in range(len(self._holders[index]))
            ]
        grads = self._placeholders[index]
        if 0 in used or CLEARED in used:
            grads = [grad if self.is_live(grad) else None for grad in grads]
        for slot, grad in local.items():
            if grads[slot] is not None:
                grads[slot].local = grad
        for holder, grad in zip(self._holders[index], grads, strict=True):
            if grad is not None:
                holder.grad = grad
        self._shown[index] = Shown(bytes(used), grads, bool(local))

    def _new(self, index: int, position: int) -> Placeholder:
        chunk = self._reducer.chunks[index]
        shard = position - len(chunk.params)
        slot = position if shard < 0 else chunk.shards[shard][0].slot
        made = Placeholder.like(self._holders[index][position], chunk.spec.slots[slot].name)
        made.owner, made.place, made.of_shard = ref(self), (index, slot), shard >= 0
        return made

    def _is_intact(self, index: int) -> bool:
        shown = self._shown[index]
        return not shown.hides_local and all(
            map(is_, map(_grad, self._holders[index]), shown.grads)
        )

    def _uncover(self, index: int) -> set[int]:
        """Returns the slots whose gradients the loop has cleared or replaced."""
        cleared, grads = set(), self._shown.pop(index).grads
        # Shards come first: clearing one also clears its parameter.
        for holder, given in reversed(list(zip(self._holders[index], grads, strict=True))):
            now = holder.grad
            if type(now) is Placeholder and now is not given:
                holder.grad = now.local
                if not now.stands_for_nothing:
                    raise now.refusal()
            if given is None:
                continue
            if now is given or given.added_to:
                holder.grad = (
                    None if given.place[1] in cleared and not given.added_to else given.local
                )
            else:
                cleared.add(given.place[1])
            given.local, given.added_to = None, False
        return cleared

    def _drop(self, index: int, slots: Iterable[int], flag: int = CLEARED) -> None:
        reducer = self._reducer
        chunk, used = reducer.chunks[index], reducer.used[index]
        for slot in slots:
            reducer.conclude()  # only a pass that raised has left anything on its way
            reducer.drain()
            reducer.apply_scale()
            if chunk.grad is not None and (piece := chunk.spec.piece(slot, chunk.rank)):
                chunk.cut(chunk.grad, piece).fill_(-0.0)
            reducer.had_grad[index][slot] = 0
            used[slot], reducer.agreed, self._settled = flag, False, False

    def _retire(self, index: int) -> None:
        """A placeholder that the loop has kept must not stand for the next gradient."""
        placeholders = self._placeholders[index]
        counts = list(map(sys.getrefcount, placeholders))
        for position in range(len(counts)) if max(counts) > _UNHELD else ():
            if counts[position] > _UNHELD and not self.is_live(placeholders[position]):
                del placeholders[position].owner
                placeholders[position] = self._new(index, position)


_UNHELD = max(map(sys.getrefcount, [object()]))


def _is_number(value: Any) -> bool:
    is_tensor = type(value) is Tensor and value.numel() == 1
    return is_tensor or isinstance(value, int | float | None)


def _operand(value: Any, factor: int, part: Tensor) -> Any:
    if isinstance(value, Tensor):
        value = value.reshape(()).to(part.device)
    return value if value is None or factor == 1 else value * factor
