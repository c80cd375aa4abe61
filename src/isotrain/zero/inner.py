"""Make an ordinary optimizer step this rank's shards in place of the model's parameters."""

import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from .chunk import Chunk
from .errors import ZeroError
from .reducer import Reducer
from .shard import Shard
from .torch_internals import has_step_pre_hooks, tree_leaves

# Each element's update depends on that element alone. A subclass may add anything, so it is not.
ELEMENTWISE = {optim.SGD, optim.ASGD, optim.Rprop, optim.RMSprop, optim.Adagrad, optim.Adadelta}
ELEMENTWISE |= {optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam}


def is_elementwise(optimizer_class: Any) -> bool:
    """Whether ranges may cut through tensors. A class declares it with `elementwise = True`."""
    optimizer_class = _unwrapped(optimizer_class)
    return optimizer_class in ELEMENTWISE or vars(optimizer_class).get("elementwise") is True


def needs_closure(optimizer_class: Any) -> bool:
    method = getattr(optimizer_class, "step", None)
    closure = inspect.signature(method).parameters.get("closure") if method else None
    return closure is not None and closure.default is closure.empty


def parameter_groups(
    model: nn.Module, optimizer: Any, params: Iterable[Any] | None, arguments: dict[str, Any]
) -> list[dict]:
    """The groups of an instance, or those that a class is to get, still of whole parameters."""
    if isinstance(optimizer, optim.Optimizer):
        if given := [*arguments, *(["params"] if params is not None else [])]:
            raise ZeroError(f"{given[0]}= goes with an optimizer class, but this one is built.")
        _check_class(type(optimizer))
        _check_instance(optimizer)
        return optimizer.param_groups
    _check_class(optimizer)
    entries = list(model.parameters() if params is None else params)
    if not entries:
        raise ZeroError("There are no parameters to optimize.")
    # The base class brings every accepted form to one. It writes into the dicts that it is given.
    copies: list = [dict(entry) if isinstance(entry, dict) else entry for entry in entries]
    return optim.Optimizer(copies, {}).param_groups


def build(
    optimizer: Any, groups: list[dict], shards: dict[int, Shard], arguments: dict[str, Any]
) -> optim.Optimizer:
    """An instance is converted in place, so that its scheduler, hooks and state all carry on."""
    for group in groups:
        kept = [index for index, p in enumerate(group["params"]) if id(p) in shards]
        if "param_names" in group:
            group["param_names"] = [group["param_names"][index] for index in kept]
        group["params"] = [shards[id(group["params"][index])].values for index in kept]
    if not isinstance(optimizer, optim.Optimizer):
        # A constructor may expect bare tensors, but only a group is allowed to be empty.
        bare = len(groups) == 1 and list(groups[0]) == ["params"] and groups[0]["params"]
        return optimizer(bare or groups, **arguments)
    for parameter in [key for key in optimizer.state if isinstance(key, Tensor)]:
        state = optimizer.state.pop(parameter)
        if shard := shards.get(id(parameter)):
            optimizer.state[shard.values] = {
                key: value if key == "step" else _part(value, shard) for key, value in state.items()
            }
    return optimizer


def step(optimizer: Any, active: list[tuple[Chunk, bytearray]], reducer: Reducer) -> None:
    """Step the shards whose parameters had a gradient on any rank."""
    device, ranks = reducer.peers.device, reducer.divisor
    # Not all layouts can fuse, and dividing rounds otherwise than multiplying.
    if fused := not reducer.exact and _can_fuse_scale(optimizer, [chunk for chunk, _ in active]):
        optimizer.grad_scale = torch.as_tensor(ranks / reducer.scale, dtype=torch.float).to(device)
    else:
        reducer.apply_scale(1 / ranks)
    stepped = []
    for chunk, used in active:
        chunk.thaw()
        grad = torch.zeros_like(chunk.master) if chunk.grad is None else chunk.grad
        grad = grad.to(chunk.master.device)
        for piece, shard in chunk.shards:
            if used[piece.slot]:
                shard.values.grad = chunk.cut(grad, piece)
                stepped.append((chunk, piece, shard.values, shard.values.data_ptr()))
    try:
        optimizer.step()
    finally:
        if fused:
            del optimizer.grad_scale
    for chunk, piece, values, address in stepped:
        values.grad = None
        if values.data_ptr() != address:  # the optimizer wrote `p.data = ...`
            values.data = chunk.cut(chunk.master, piece).copy_(values)
    if device.type == "cuda" and any(chunk.offload for chunk, _ in active):
        _pin_state(optimizer)


def _unwrapped(optimizer_class: Any) -> Any:
    return optimizer_class.func if isinstance(optimizer_class, partial) else optimizer_class


def _check_class(optimizer_class: Any) -> None:
    optimizer_class = _unwrapped(optimizer_class)
    name = getattr(optimizer_class, "__name__", repr(optimizer_class))
    if not callable(optimizer_class):
        raise ZeroError(f"Expected an optimizer or its class, not {name}.")
    if optimizer_class is optim.SparseAdam:
        raise ZeroError("SparseAdam needs sparse gradients, which cannot be sharded. Use Adam.")
    if needs_closure(optimizer_class):
        raise ZeroError(
            f"{name} re-evaluates a closure, which needs the whole model's gradient on one rank. "
            "Choose another optimizer, or do not shard."
        )


def _check_instance(optimizer: optim.Optimizer) -> None:
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    for attribute, value in vars(optimizer).items():
        if attribute in ("param_groups", "state"):
            continue
        keys = list(value) if isinstance(value, dict | set) else []
        if any(id(leaf) in held for leaf in tree_leaves(value) + keys):
            name = type(optimizer).__name__
            raise ZeroError(
                f"{name}.{attribute} refers to the model's parameters and would miss the shards. "
                f"Pass the class: ZeroOptimizer(model, {name}, ...)."
            )


def _can_fuse_scale(optimizer: optim.Optimizer, chunks: list[Chunk]) -> bool:
    """Fused kernels divide by `optimizer.grad_scale`, an fp32 number, which saves a pass."""
    return (
        type(optimizer) in (optim.Adam, optim.AdamW, optim.SGD)
        and not has_step_pre_hooks(optimizer)
        and all(group.get("fused") for group in optimizer.param_groups)
        and all(c.spec.master_dtype == torch.float32 and not c.offload for c in chunks)
    )


def _pin_state(optimizer: optim.Optimizer) -> None:
    for state in optimizer.state.values():
        for key, value in state.items():
            if isinstance(value, Tensor) and value.dim() and not value.is_pinned():
                state[key] = value.pin_memory()


def _part(value: Any, shard: Shard) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.is_meta:
        raise ZeroError(
            f"The optimizer built its state for {shard.name} on the meta device. Pass its class."
        )
    if tuple(value.shape) != shard.shape:
        return value.to(shard.values.device)
    part = value.reshape(-1)[shard.offset : shard.offset + shard.values.numel()]
    dtype = shard.values.dtype if value.is_floating_point() else value.dtype
    return torch.empty_like(shard.values, dtype=dtype).copy_(part.view(shard.values.shape))
