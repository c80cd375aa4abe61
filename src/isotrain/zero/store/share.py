"""One rank's share of a checkpoint, and how the shares merge into a manifest."""

import contextlib
import heapq
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..shard import Shard
from . import hidden
from .files import DTYPES, Entry, StoreError

# Group options that belong to the process and its device, not to the state.
LOCAL_OPTIONS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
# torch.optim's scalar state, which its shape cannot tell apart for a parameter without dimensions.
SCALAR_STATE = {"step", "mu_product", "eta", "mu"}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


@dataclass
class State:
    """One rank's live view of what is saved, under any strategy."""

    model: nn.Module  # for its buffers, ties and keys; its parameters are never read
    optimizer: torch.optim.Optimizer | None  # a plain one, with state keyed by `Shard.values`
    shards: list[Shard]
    averages: list[Shard] = field(default_factory=list)  # of the weights, in the same cuts


def model_entries(model: nn.Module) -> tuple[dict[str, str], dict[str, Any]]:
    """Split `state_dict` into each parameter key's shard name, and the other keys' values."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    entries = model.state_dict(keep_vars=True)
    parameters = {key: names[id(value)] for key, value in entries.items() if id(value) in names}
    return parameters, {key: value for key, value in entries.items() if key not in parameters}


class Share:
    """What one rank writes: tensors for its file, and its part of the manifest."""

    def __init__(self, state: State, meta: dict[str, Any], rank: int, world_size: int) -> None:
        self.entries: list[Entry] = []
        self.pieces: list[tuple[str, str, list[int], int, int]] = []
        self.states: dict[str, Any] = {}
        self.common: dict[str, Any] = {}
        named = state.model.named_parameters()
        self.frozen = {f"model/{name}" for name, p in named if not p.requires_grad}
        sharded = world_size > 1 and not all(shard.replicated for shard in state.shards)
        states, extra = hidden.collect(state.optimizer, sharded) if state.optimizer else ({}, [])
        for shard in _to_write(state.shards, rank, world_size):
            self._add(f"model/{shard.name}", shard.values, shard.shape, shard.offset)
            self._add_state(shard, states.get(shard.values, {}))
        for shard in _to_write(state.averages, rank, world_size):
            self._add(f"average/{shard.name}", shard.values, shard.shape, shard.offset)
        if rank == 0:
            parameters, others = model_entries(state.model)
            model = {key: {"$tensor": f"model/{name}"} for key, name in parameters.items()}
            model |= {key: self._encode(f"model/{key}", value) for key, value in others.items()}
            self.common = {"meta": self._encode("meta", meta), "model": model}
            if state.optimizer:
                inner = hidden.with_own_state(state.optimizer).items()
                self.common["optimizer"] = self._describe(state.optimizer, "") | {
                    "inner": {
                        path: self._describe(held, f"{path}/") for path, held in inner if held.state
                    },
                    "extra_state": self._encode("extra_state", extra),
                }

    def _add(self, key: str, values: Tensor, shape: Sequence[int], offset: int) -> None:
        if values.dtype not in DTYPE_CODES or values.layout != torch.strided:
            raise StoreError(f"safetensors cannot hold {key} ({values.dtype}, {values.layout}).")
        dtype, length = DTYPE_CODES[values.dtype], values.numel()
        self.pieces.append((key, dtype, list(shape), offset, length))
        if length:
            stored_shape = shape if length == math.prod(shape) else [length]
            self.entries.append(Entry(key, dtype, stored_shape, lambda: values))

    def _add_state(self, shard: Shard, state: dict[str, Any]) -> None:
        # What is not element-wise is equal in all of a parameter's shards, so the first writes it.
        first = shard.offset == 0 and (shard.values.numel() > 0 or math.prod(shard.shape) == 0)
        described: dict[str, Any] = {}
        for name, value in state.items():
            key = f"optimizer/{shard.name}/{name}"
            like_shard = isinstance(value, Tensor) and value.shape == shard.values.shape
            if like_shard and not (value.ndim == 0 and own_name(name) in SCALAR_STATE):
                self._add(key, value, shard.shape, shard.offset)
                described[name] = {"$elementwise": key}
            elif first:
                described[name] = self._encode(key, value)
        if first and described:
            self.states[shard.name] = described

    def _describe(self, optimizer: torch.optim.Optimizer, path: str) -> dict[str, Any]:
        groups: list[dict[str, Any]] = [{} for _ in optimizer.param_groups]
        for index, group in enumerate(optimizer.param_groups):
            for name in sorted(group.keys() - LOCAL_OPTIONS):
                # An option such as a function or a dtype comes from the constructor again.
                with contextlib.suppress(StoreError):
                    groups[index][name] = self._encode(f"groups/{path}{index}/{name}", group[name])
        shared = {key: value for key, value in optimizer.state.items() if isinstance(key, str)}
        return {
            "class": type(optimizer).__name__,
            "groups": groups,
            "shared": self._encode(f"shared/{path}".rstrip("/"), shared),
        }

    def _encode(self, key: str, value: Any) -> Any:
        """The value as strict JSON. Its tensors go to the file and leave a reference."""
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, numbers.Integral):
            return int(value)
        if isinstance(value, numbers.Real):
            return float(value) if math.isfinite(value) else {"$float": str(float(value))}
        if isinstance(value, Tensor):
            self._add(key, value, value.shape, 0)
            return {"$tensor": key}
        if isinstance(value, list | tuple):
            items = [self._encode(f"{key}/{index}", item) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"$tuple": items}
        if isinstance(value, dict):
            if all(isinstance(name, str) and "/" not in name and "$" not in name for name in value):
                return {name: self._encode(f"{key}/{name}", item) for name, item in value.items()}
            return {"$dict": self._encode(key, [list(pair) for pair in value.items()])}
        raise StoreError(
            f"Cannot store {key}, a {type(value).__name__}. Nothing is pickled, so use tensors, "
            "numbers, strings, lists, tuples and dicts."
        )


def decode(value: Any, read: Callable[[str], Tensor]) -> Any:
    """Undo `Share._encode`."""
    match value:
        case {"$tensor": key}:
            return read(key)
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(decode(items, read))
        case {"$dict": pairs}:
            return dict(decode(pairs, read))
        case dict():
            return {name: decode(item, read) for name, item in value.items()}
        case list():
            return [decode(item, read) for item in value]
    return value


def _to_write(shards: list[Shard], rank: int, world_size: int) -> list[Shard]:
    """This rank's own shards, and an even part of those that every rank holds."""
    mine = [shard for shard in shards if not (shard.replicated or shard.replica)]
    replicated = [shard for shard in shards if shard.replicated]
    loads = [(0, writer) for writer in range(world_size)]  # a heap
    for shard in sorted(replicated, key=lambda shard: (-shard.values.nbytes, shard.name)):
        load, writer = loads[0]
        heapq.heapreplace(loads, (load + shard.values.nbytes, writer))
        if writer == rank:
            mine.append(shard)
    return mine


def merge(pieces_by_file: dict[str, list], model: dict[str, Any]) -> dict[str, Any]:
    """The manifest's table of tensors. Refuses shares that do not add up to whole tensors."""
    tensors: dict[str, Any] = {}
    for file, pieces in pieces_by_file.items():
        for key, dtype, shape, offset, length in pieces:
            tensor = tensors.setdefault(key, {"dtype": dtype, "shape": shape, "pieces": {}})
            if (dtype, shape) != (tensor["dtype"], tensor["shape"]):
                raise StoreError(f"The ranks disagree on the dtype or shape of {key}.")
            if length:
                tensor["pieces"].setdefault((offset, length), file)
    for key, tensor in tensors.items():
        spans = sorted(tensor["pieces"])
        starts = [offset for offset, _ in spans] + [math.prod(tensor["shape"])]
        if starts != [0] + [offset + length for offset, length in spans]:
            raise StoreError(f"The ranks' shards of {key} do not add up to the whole tensor.")
        tensor["pieces"] = [[tensor["pieces"][span], *span] for span in spans]
    for name, value in model.items():
        if (key := tensor_key(value)) and key not in tensors:
            raise StoreError(f"No rank holds a shard of {name}.")
    return tensors


def own_name(key: Any) -> str:
    """A key of optimizer state, without the path of the inner optimizer that it belongs to."""
    return str(key).rpartition(hidden.SEPARATOR)[2]


def tensor_key(value: Any) -> str | None:
    """Where an encoded value is stored, if it is a tensor."""
    return value.get("$tensor") if isinstance(value, dict) else None
