"""Stop a forward pass that does what FSDP would get wrong without a word."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from isotrain.errors import UserError
from isotrain.zero.torch_internals import storage_id, tree_leaves, version


class ForwardGuard:
    def __init__(self, units: dict[str, Any], members: dict[str, dict[str, Any]]) -> None:
        """`members` has each unit's DTensors by name. The root's path is empty."""
        self._model, self._members = units[""], members
        self._passes, self._in_forward = 0, False
        self._marks: dict[str, dict[str, Any]] = {}
        self._storages = {
            n: (p, storage_id(p)) for held in members.values() for n, p in held.items()
        }
        for path, unit in units.items():
            # Inside FSDP's own hooks, where the parameters are gathered.
            unit.register_forward_pre_hook(functools.partial(self._before, path))
            unit.register_forward_hook(functools.partial(self._after, path), prepend=True)

    def check_sharded(self) -> None:
        for name, (parameter, storage) in self._storages.items():
            if storage_id(parameter) != storage:
                raise _lost(name)

    def _before(self, path: str, *_: Any) -> None:
        if not path:
            self._passes, self._in_forward = self._passes + 1, True
        self._marks[path] = self._read_marks(path)

    def _after(self, path: str, unit: nn.Module, arguments: Any, outputs: Any) -> None:
        before = self._marks.pop(path, {})
        for name, mark in self._read_marks(path).items():
            if mark != before.get(name, mark):
                raise _lost(name)
        if not path:
            self._in_forward = False
            return
        for output in tree_leaves(outputs):
            if isinstance(output, Tensor) and output.grad_fn is not None:
                output.register_hook(functools.partial(self._on_backward, path))

    def _read_marks(self, path: str) -> dict[str, Any]:
        # A write through `.data` shows only in the values, and reading those waits for the device.
        by_value = self._passes.bit_count() == 1
        gathered = {name: self._model.get_parameter(name) for name in self._members[path]}
        return {
            name: (
                p.data_ptr(),
                version(p),
                by_value and p.is_floating_point() and repr(p.detach().norm().item()),
            )
            for name, p in gathered.items()
        }

    def _on_backward(self, path: str, _: Tensor) -> None:
        # FSDP's second derivatives are wrong, and any backward pass frees the root's parameters.
        if self._in_forward and (torch.is_grad_enabled() or self._members[""]):
            raise UserError(
                f"sharding=fsdp cannot take a gradient through {path} within the forward pass, as "
                "a gradient penalty does. Use sharding=zero sharding.stage=3."
            )


def _lost(name: str) -> UserError:
    return UserError(
        f"The forward pass writes to the parameter {name}, and sharding=fsdp would lose that. "
        f"Write to it in after_update, or use sharding=zero."
    )
