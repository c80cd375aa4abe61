"""A parameter outside its running block wears a class that notices when it is read."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from .errors import ZeroError
from .torch_internals import tree_leaves, without_subclass_dispatch

# What can be answered without the values. So can all properties but these few.
_METADATA = re.compile(
    "size|n?dim(ension)?|numel|nelement|element_size|is_floating_point|is_complex|get_device|"
    "untyped_storage|requires_grad_|register_.*hook|new_(empty|full|ones|zeros)|__len__|__dir__|"
    "_has_compatible_shallow_copy_type"
)
_CASTS = frozenset({"to", "cpu", "cuda", "float", "double", "half", "bfloat16"})
_VALUE_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})


def guard_class(
    plain: type, reading: Callable[[], AbstractContextManager], once: bool = False
) -> type:
    """A subclass of `plain` whose operations run inside `reading()`, which provides the values.

    With `once`, a parameter that has been read stays plain.
    """

    def dispatch(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_cast(func) and type(args[0]) is cls and probe_cast(func, args, kwargs) is None:
            return args[0]  # or Accelerate's `model.to(device)` would gather the whole model
        if getattr(func, "__name__", "") == "_use_count" and not once:
            raise ZeroError(
                "torch.utils.swap_tensors cannot move a parameter that stage 3 has sharded. "
                "Swap the values: a.data, b.data = b.data, a.data."
            )
        if not needs_values(func, args):
            with without_subclass_dispatch():
                return func(*args, **kwargs)
        mine = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is cls]
        with reading():
            for parameter in mine:
                parameter.__class__ = plain
            try:  # if other blocks' parameters take part, their guards are asked next
                return func(*args, **kwargs)
            finally:
                for parameter in () if once else mine:
                    parameter.__class__ = cls

    def copy(self: Tensor, memo: dict) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.detach().clone(), self.requires_grad))

    members: dict = {"__torch_function__": classmethod(torch.compiler.disable(dispatch))}
    members |= {"__deepcopy__": copy, "__module__": plain.__module__ if once else __name__}
    return type(f"Idle{plain.__name__}", (plain,), members)


def is_guarded(parameter: Tensor | None) -> bool:
    return type(parameter).__module__ == __name__


def is_cast(func: Any) -> bool:
    return getattr(func, "__name__", "") in _CASTS


def probe_cast(func: Any, args: Any, kwargs: dict) -> Tensor | None:
    """An empty tensor with the cast's dtype and device, or None if the cast changes nothing."""
    with without_subclass_dispatch():
        before = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
        rest = [
            torch.empty(0, dtype=a.dtype, device=a.device) if torch.is_tensor(a) else a
            for a in args[1:]
        ]
    plain = {key: value for key, value in kwargs.items() if key != "memory_format"}
    after = func(before, *rest, **plain)
    same = (after.dtype, after.device) == (before.dtype, before.device)
    return None if same and len(plain) == len(kwargs) and not kwargs.get("copy") else after


def needs_values(func: Any, args: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name == "__set__" and args[0] is args[1]:
        return False
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(func.__self__, "__name__", "") in _VALUE_PROPERTIES
    return not _METADATA.fullmatch(name)
