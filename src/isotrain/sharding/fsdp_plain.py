"""A model under FSDP as a plain one, for the length of a hook.

FSDP's parameters are DTensors outside its forward passes. They cannot be mixed with plain tensors,
and an assignment to their `.data` is lost. So a hook gets other parameters, which are gathered when
it first reads them and written back afterwards, and FSDP's forward hooks are taken off meanwhile.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from isotrain.errors import UserError
from isotrain.sharding.fsdp_order import END, BlockOrder
from isotrain.zero import Shard
from isotrain.zero.guard import guard_class
from isotrain.zero.torch_internals import forward_hooks, parameter_slots, without_subclass_dispatch


def hook_ids(modules: Iterable[nn.Module]) -> set[int]:
    return {key for module in modules for hooks in forward_hooks(module) for key in hooks}


class PlainView:
    def __init__(
        self,
        model: nn.Module,
        units: dict[str, dict[str, Any]],
        fsdp_hooks: set[int],
        order: BlockOrder,
    ) -> None:
        """`units` has each unit's DTensors by name."""
        self._units, self._fsdp_hooks, self._order = units, fsdp_hooks, order
        self._gathered: set[str] = set()
        self._plain: dict[Any, nn.Parameter] = {}  # by DTensor
        for path, members in units.items():
            guard = guard_class(nn.Parameter, functools.partial(self._reading, path))
            for sharded in members.values():
                self._plain[sharded] = nn.Parameter(_placeholder(sharded), sharded.requires_grad)
                self._plain[sharded].__class__ = guard
        self._slots = [
            (slots, key, sharded)
            for slots in map(parameter_slots, model.modules())
            for key, sharded in slots.items()
            if sharded is not None
        ]
        self._hooks = [
            h for m in model.modules() for h in forward_hooks(m) if fsdp_hooks & h.keys()
        ]

    @contextlib.contextmanager
    def applied(self, shards: list[Shard]) -> Iterator[None]:
        for slots, key, sharded in self._slots:
            slots[key] = self._plain[sharded].requires_grad_(sharded.requires_grad)
        before = [dict(hooks) for hooks in self._hooks]
        for hooks in self._hooks:
            for number in self._fsdp_hooks & hooks.keys():
                del hooks[number]
        self._order.begin_hook()
        try:
            yield
            self._order.agree(END)
        finally:
            self._order.rejoin()
            self._take_off(before, shards)

    def _take_off(self, before: list[dict[int, Any]], shards: list[Shard]) -> None:
        for hooks, earlier in zip(self._hooks, before, strict=True):
            # In their old order, with those that the hook has added and without those it removed.
            kept = {key: f for key, f in earlier.items() if key in hooks or key in self._fsdp_hooks}
            kept |= hooks
            hooks.clear()
            hooks.update(kept)
        for slots, key, sharded in self._slots:
            if slots.get(key) is not self._plain[sharded]:
                raise UserError(f"A hook replaced the parameter '{key}'. Write to it in place.")
            slots[key] = sharded.requires_grad_(slots[key].requires_grad)
        self._write_back({shard.name: shard for shard in shards})

    @contextlib.contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        if path not in self._gathered:
            self._order.agree(path or "root")
            self._gathered.add(path)
            with without_subclass_dispatch(), torch.inference_mode(False), torch.no_grad():
                for sharded in self._units[path].values():
                    self._plain[sharded].data = sharded.full_tensor()
        yield

    @torch.no_grad()
    def _write_back(self, shards: dict[str, Shard]) -> None:
        with without_subclass_dispatch():
            while self._gathered:
                for name, sharded in self._units[self._gathered.pop()].items():
                    plain, shard = self._plain[sharded], shards[name]
                    mine = plain.flatten()[shard.offset : shard.offset + shard.values.numel()]
                    shard.values.copy_(mine.view(shard.values.shape))
                    plain.grad, plain.data = None, _placeholder(sharded)


def _placeholder(like: torch.Tensor) -> torch.Tensor:
    return torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)
