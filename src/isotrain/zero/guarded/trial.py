"""Before sharding an optimizer that may already be built, try a twin of it on small tensors."""

import copy
import inspect
from functools import partial
from typing import Any

from torch import Tensor, optim

from ..errors import ZeroError
from ..inner import PASS_A_CLASS, attributes, construct, is_built, unwrapped, with_inner
from ..probe import splitting_obstacle
from ..store.hidden import inner_optimizers
from ..torch_internals import tree_leaves


def check_splitting(optimizer: Any, groups: list[dict], arguments: dict, device: Any) -> None:
    """Refuse an optimizer that may take other steps on one rank's parameters than on all."""
    source = type(optimizer) if is_built(optimizer) else unwrapped(optimizer)
    name = source.__name__ if inspect.isclass(source) else "The optimizer"
    if is_built(optimizer):
        _check_copies(optimizer)
    if getattr(source, "__module__", "").startswith("torch.optim"):
        return
    factory = partial(_rebuilt, optimizer) if is_built(optimizer) else optimizer
    twin = partial(construct, factory, arguments)
    # The loop seeds its own noise, and DDP does not keep that alike on all layouts either.
    if obstacle := splitting_obstacle(twin, groups, device, closures=True, allow_noise=True):
        raise ZeroError(f"{name} {obstacle}. Use DDP, or pass elementwise=False to accept that.")


def _rebuilt(optimizer: Any, groups: list[dict]) -> Any:
    """Another optimizer of this kind, for a trial. A wrapper gets another of what it wraps."""
    first, *names = inspect.signature(type(optimizer)).parameters
    known = vars(optimizer) | getattr(optimizer, "defaults", {})
    options = {name: known[name] for name in names if name in known}
    options = {name: type(value) if is_built(value) else value for name, value in options.items()}
    held = list(inner_optimizers(optimizer).values())
    wraps = held and not first.startswith("param")
    try:
        return type(optimizer)(_rebuilt(held[0], groups) if wraps else groups, **options)
    except TypeError:  # it has not kept an argument under its name
        if held:
            raise
    twin = object.__new__(type(optimizer))
    optim.Optimizer.__init__(twin, groups, optimizer.defaults)
    extras = vars(optimizer).keys() - vars(twin).keys() - {"step"}  # a scheduler replaces `step`
    vars(twin).update({name: copy.deepcopy(vars(optimizer)[name]) for name in extras})
    return twin


def _check_copies(optimizer: Any) -> None:
    shapes = {p.shape for group in optimizer.param_groups for p in group["params"] if p.dim()}
    for held in with_inner(optimizer):
        for attribute, value in attributes(held).items():
            if any(isinstance(x, Tensor) and x.shape in shapes for x in tree_leaves(value)):
                raise ZeroError(
                    f"{type(held).__name__}.{attribute} has tensors for whole parameters, which "
                    f"would not fit the shards. {PASS_A_CLASS}"
                )
