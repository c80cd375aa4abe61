"""What `parameter.grad` holds while the gradient is sharded: a tensor with no values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import ZeroError
from ..guard import is_cast, needs_values, probe_cast
from ..torch_internals import (
    is_accumulating,
    tensor_without_values,
    tree_leaves,
    without_subclass_dispatch,
)

_ALIASES = ("data", "detach", "detach_")


class Placeholder(Tensor):
    """It hands every use of its values to `owner`, which does it on the shards or refuses."""

    label: str  # the parameter's name
    owner: Callable[[], Any] = staticmethod(lambda: None)  # weak; None once it is out of date
    place: tuple[int, int]  # chunk and slot
    of_shard = False
    local: Tensor | None = None  # this rank's part that is not reduced yet
    added_to = False  # by autograd, which may have put the sum in its place
    stands_for_nothing = False  # so it may be dropped wherever it turns up

    @staticmethod
    def like(tensor: Tensor, name: str, shape: Any = None) -> Any:
        shape = tensor.shape if shape is None else shape
        made = tensor_without_values(Placeholder, shape, tensor.dtype, tensor.device)
        made.label = name
        return made

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<sharded gradient of {self.label}>"

    def __deepcopy__(self, memo: dict) -> None:
        raise self.refusal()

    def refusal(self) -> ZeroError:
        owner = self.owner()
        if self.of_shard:
            return ZeroError(
                f"The gradient of {self.label} is sharded, and only the inner optimizer's one "
                "step() can read it. Put a wrapper inside, as in ZeroOptimizer(model, lambda "
                "params: Wrapper(AdamW(params))). Optimizers with two passes cannot be sharded."
            )
        if owner is None or not owner.is_live(self):
            return ZeroError(
                f"The gradient of {self.label} was used up by step(), cleared or moved. Before "
                "that, keep optimizer.full_gradient(parameter), and assign it to .grad if need be."
            )
        return ZeroError(
            f"The gradient of {self.label} is sharded. Read it with optimizer.full_gradient"
            "(parameter) on all ranks. To change it, assign the result to parameter.grad."
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = args[0] if args else None
        if type(first) is cls:
            if name in _ALIASES or (name == "__get__" and func.__self__.__name__ in _ALIASES):
                return first
            if is_cast(func):  # `model.to()` moves gradients too
                return _cast(first, probe_cast(func, args, kwargs))
        if not needs_values(func, args):
            with without_subclass_dispatch():
                return func(*args, **kwargs)
        one = next(leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is cls)
        owner = one.owner()
        if owner is None or (result := owner.use(name, func, args, kwargs)) is NotImplemented:
            raise one.refusal()
        return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        one = next(leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is cls)
        if not is_accumulating() or not (one.owner() or one.stands_for_nothing):
            raise one.refusal()
        if owner := one.owner():
            owner.added_to(one)
        one.local = args[1].clone() if one.local is None else one.local + args[1]
        one.added_to = True
        return one if func is torch.ops.aten.add_.Tensor else one.local


def _cast(placeholder: Placeholder, probe: Tensor | None) -> Tensor:
    if probe is None:
        return placeholder
    moved = Placeholder.like(probe, placeholder.label, placeholder.shape)
    owner = placeholder.owner()
    moved.stands_for_nothing = (
        not owner.is_live(placeholder) if owner else placeholder.stands_for_nothing
    )
    return moved
