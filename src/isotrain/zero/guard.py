"""A parameter outside its running block wears a class that notices when it is read."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from .torch_internals import tree_leaves, without_subclass_dispatch

# What can be answered without the values. So can all properties but these few.
_METADATA = re.compile(
    "size|n?dim(ension)?|numel|nelement|element_size|is_floating_point|is_complex|get_device|"
    "untyped_storage|requires_grad_|register_.*hook|new_(empty|full|ones|zeros)|__len__|__dir__"
)
_VALUE_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})


def guard_class(plain: type, reading: Callable[[], AbstractContextManager]) -> type:
    """A subclass of `plain` whose operations run inside `reading()`, which provides the values."""

    def dispatch(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _needs_values(func):
            with without_subclass_dispatch():
                return func(*args, **kwargs)
        mine = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is cls]
        with reading():
            for parameter in mine:
                parameter.__class__ = plain
            try:  # if other blocks' parameters take part, their guards are asked next
                return func(*args, **kwargs)
            finally:
                for parameter in mine:
                    parameter.__class__ = cls

    def copy(self: Tensor, memo: dict) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.detach().clone(), self.requires_grad))

    members: dict = {"__torch_function__": classmethod(torch.compiler.disable(dispatch))}
    return type(f"Idle{plain.__name__}", (plain,), members | {"__deepcopy__": copy})


def _needs_values(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(func.__self__, "__name__", "") in _VALUE_PROPERTIES
    return not _METADATA.fullmatch(name)
