"""Make an ordinary optimizer step this rank's shards in place of the model's parameters."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, optim

from .chunk import Chunk
from .errors import ZeroError
from .probe import takes_closure
from .reducer import Reducer
from .shard import Shard
from .store.hidden import inner_optimizers
from .torch_internals import has_step_pre_hooks, tree_leaves, version

# Each element's update depends on that element alone. A subclass may add anything, so it is not.
ELEMENTWISE = {optim.SGD, optim.ASGD, optim.Rprop, optim.RMSprop, optim.Adagrad, optim.Adadelta}
ELEMENTWISE |= {optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam}
_REEVALUATES = (
    "{} re-evaluates a closure, which needs the whole model's gradient on one rank. "
    "Choose another optimizer, or do not shard."
)
PASS_A_CLASS = "Pass the class, or a function that builds the optimizer from parameters."


class WatchedShard(nn.Parameter):
    """A shard between steps. Writes through its `.data` advance its version, and so are seen."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        raise ZeroError("A shard lives in its chunk. Write p.data.copy_(x), not p.data = x.")


def is_built(optimizer: Any) -> bool:
    """Some wrappers are no subclasses of torch's Optimizer."""
    return not inspect.isclass(optimizer) and hasattr(optimizer, "param_groups")


def is_elementwise(optimizer_class: Any) -> bool:
    """Whether ranges may cut through tensors. A class declares it with `elementwise = True`."""
    optimizer_class = unwrapped(optimizer_class)
    return optimizer_class in ELEMENTWISE or vars(optimizer_class).get("elementwise") is True


def needs_closure(optimizer_class: Any) -> bool:
    method = getattr(optimizer_class, "step", None)
    closure = inspect.signature(method).parameters.get("closure") if method else None
    return closure is not None and closure.default is closure.empty


def parameter_groups(
    model: nn.Module, optimizer: Any, params: Iterable[Any] | None, arguments: dict[str, Any]
) -> list[dict]:
    """The groups of an instance, or those that a class is to get, still of whole parameters."""
    if is_built(optimizer):
        if given := [*arguments, *(["params"] if params is not None else [])]:
            raise ZeroError(f"{given[0]}= goes with an optimizer class, but this one is built.")
        _check_class(type(optimizer))
        for held in with_inner(optimizer):
            _check_instance(held, optimizer)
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
    everyone = with_inner(optimizer) if is_built(optimizer) else []
    groups = [*groups, *(group for held in everyone for group in held.param_groups)]
    for group in {id(group): group for group in groups}.values():
        kept = [index for index, p in enumerate(group["params"]) if id(p) in shards]
        if "param_names" in group:
            group["param_names"] = [group["param_names"][index] for index in kept]
        group["params"] = [shards[id(group["params"][index])].values for index in kept]
    for states in {id(held.state): held.state for held in everyone}.values():
        for parameter in [key for key in states if isinstance(key, Tensor)]:
            state = states.pop(parameter)
            if shard := shards.get(id(parameter)):
                states[shard.values] = {
                    key: item if key == "step" else _part(item, shard)
                    for key, item in state.items()
                }
    return optimizer if everyone else construct(optimizer, arguments, groups)


def step(
    optimizer: Any,
    active: list[tuple[Chunk, bytearray]],
    reducer: Reducer,
    had_closure: bool,
    loss: Any,
) -> None:
    """Step the shards whose parameters had a gradient on any rank. `loss` is the closure's."""
    device, ranks = reducer.peers.device, reducer.divisor
    # Not all layouts can fuse, and dividing rounds otherwise than multiplying.
    if fused := not reducer.exact and _can_fuse_scale(optimizer, [chunk for chunk, _ in active]):
        optimizer.grad_scale = torch.as_tensor(ranks / reducer.scale, dtype=torch.float).to(device)
    else:
        reducer.apply_scale(1 / ranks)
    stepped, watched = [], bool(reducer.listener)
    for (chunk, used), grad in zip(active, _beside_masters(active, device), strict=True):
        for piece, shard in chunk.shards:
            values = shard.values
            stepped.append((chunk, piece, values, values.data_ptr(), values.grad))
            if watched:
                values.__class__ = nn.Parameter
            if used[piece.slot]:
                values.grad = chunk.cut(grad, piece)
    try:
        if not had_closure or type(optimizer) in ELEMENTWISE or not takes_closure(optimizer):
            optimizer.step()
        else:
            optimizer.step(_replay(optimizer, loss, reducer))
    finally:
        if fused:
            del optimizer.grad_scale
        for chunk, piece, values, address, placeholder in stepped:
            if values.data_ptr() != address:  # the optimizer wrote `p.data = ...`
                values.data = chunk.cut(chunk.master, piece).copy_(values)
            values.grad = placeholder
            if watched:
                values.__class__ = WatchedShard


def _beside_masters(active: list[tuple[Chunk, bytearray]], device: torch.device) -> list[Tensor]:
    """The gradients. Those that leave a GPU go to pinned memory, with one wait for all."""
    on_gpu, gradients = device.type == "cuda", []
    for chunk, _ in active:
        chunk.thaw()
        gradients.append(chunk.gradient().to(chunk.master.device, non_blocking=on_gpu))
    if on_gpu and any(chunk.offload for chunk, _ in active):
        torch.cuda.current_stream(device).synchronize()
    return gradients


def _replay(optimizer: Any, loss: Any, reducer: Reducer) -> Callable[[], Any]:
    """The closure has run already. The optimizer gets its loss, averaged, if nothing has moved."""
    if isinstance(loss, Tensor | float):
        everyone = reducer.peers.everyone
        total = everyone.sum(torch.as_tensor(loss).to(everyone.device, copy=True))
        loss = total if reducer.exact else total / everyone.size
    shards = [shard.values for chunk in reducer.chunks for _, shard in chunk.shards]
    before = [[(p.data_ptr(), version(p), p.grad is None) for p in shards]]

    def closure() -> Any:
        if before.pop() != [(p.data_ptr(), version(p), p.grad is None) for p in shards]:
            raise ZeroError(_REEVALUATES.format(type(optimizer).__name__))
        before.append([(0, 0, False)])
        return loss

    return closure


def with_inner(optimizer: Any) -> list[Any]:
    return [optimizer, *inner_optimizers(optimizer).values()]


def construct(factory: Any, arguments: dict[str, Any], groups: list[dict]) -> Any:
    # A constructor may expect bare tensors, but only a group is allowed to be empty.
    bare = len(groups) == 1 and list(groups[0]) == ["params"] and groups[0]["params"]
    return factory(bare or groups, **arguments)


def unwrapped(optimizer_class: Any) -> Any:
    return optimizer_class.func if isinstance(optimizer_class, partial) else optimizer_class


def _check_class(optimizer_class: Any) -> None:
    optimizer_class = unwrapped(optimizer_class)
    name = getattr(optimizer_class, "__name__", repr(optimizer_class))
    if not callable(optimizer_class):
        raise ZeroError(f"Expected an optimizer or its class, not {name}.")
    if optimizer_class is optim.SparseAdam:
        raise ZeroError("SparseAdam needs sparse gradients, which cannot be sharded. Use Adam.")
    if needs_closure(optimizer_class):
        raise ZeroError(_REEVALUATES.format(name))


def _check_instance(optimizer: Any, outermost: Any) -> None:
    held = {id(p) for group in outermost.param_groups for p in group["params"]}
    name = type(optimizer).__name__
    if any(id(p) not in held for group in optimizer.param_groups for p in group["params"]):
        raise ZeroError(f"The inner {name} steps copies of the parameters. {PASS_A_CLASS}")
    for attribute, value in attributes(optimizer).items():
        keys = list(value) if isinstance(value, dict | set) else []
        if any(id(leaf) in held for leaf in tree_leaves(value) + keys):
            raise ZeroError(
                f"{name}.{attribute} refers to the model's parameters and would miss the shards. "
                + PASS_A_CLASS
            )


def attributes(optimizer: Any) -> dict[str, Any]:
    """All that it holds, but for what `build` converts."""
    groups, found = optimizer.param_groups, vars(optimizer)
    found = {key: value for key, value in found.items() if key != "state" and value is not groups}
    options = [[value for key, value in g.items() if key not in ("params", "lr")] for g in groups]
    return found | {"param_groups": options, "defaults": None}


def _can_fuse_scale(optimizer: optim.Optimizer, chunks: list[Chunk]) -> bool:
    """Fused kernels divide by `optimizer.grad_scale`, an fp32 number, which saves a pass."""
    return (
        type(optimizer) in (optim.Adam, optim.AdamW, optim.SGD)
        and not has_step_pre_hooks(optimizer)
        and all(group.get("fused") for group in optimizer.param_groups)
        and all(c.spec.master_dtype == torch.float32 and not c.offload for c in chunks)
    )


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
