"""Stored tensors, put back into whatever shards a rank holds now."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..shard import Shard
from ..torch_internals import unsaved_buffers
from . import hidden
from .files import Reader, StoreError
from .share import State, decode, model_entries, own_name, tensor_key

EXTRA_STATE = "_extra_state"  # torch's key for what a module's `get_extra_state` returns


def weight_keys(reader: Reader, prefer_average: bool) -> dict[str, str]:
    """The stored tensor for each `state_dict` key that has one."""
    keys = {}
    for name, value in reader.manifest["model"].items():
        if key := tensor_key(value):
            average = "average/" + key.removeprefix("model/")
            keys[name] = average if prefer_average and average in reader.tensors else key
    return keys


def match_weights(
    reader: Reader, state: State, prefer_average: bool, fresh: Collection[str] = ()
) -> dict[str, str]:
    """The stored tensor for each parameter and buffer but the `fresh`. It must be an exact fit."""
    parameters, others = model_entries(state.model)
    buffers = {key: value for key, value in others.items() if not key.endswith(EXTRA_STATE)}
    names = parameters | {key: key for key in buffers}
    stored = weight_keys(reader, prefer_average)
    # A tied parameter is found under any of its keys: Hugging Face's files hold only one.
    found = {name: stored[key] for key, name in names.items() if key in stored}
    found = {name: key for name, key in found.items() if name not in fresh}
    shapes = {shard.name: list(shard.shape) for shard in state.shards}
    shapes |= {name: list(buffer.shape) for name, buffer in buffers.items()}
    # What the model now computes for itself, and no longer saves.
    modules = state.model.named_modules(remove_duplicate=False)
    unsaved = {f"{path}.{name}".lstrip(".") for path, m in modules for name in unsaved_buffers(m)}
    faults = {
        "missing": sorted(set(names.values()) - found.keys() - set(fresh)),
        "not in the model": sorted(stored.keys() - names.keys() - others.keys() - unsaved),
        "of another shape": [
            f"{name} ({reader.tensors[key]['shape']}, the model has {shapes[name]})"
            for name, key in found.items()
            if name in shapes and reader.tensors[key]["shape"] != shapes[name]
        ],
    }
    if listed := [f"{fault}: {_some(items)}" for fault, items in faults.items() if items]:
        raise StoreError(
            f"The weights in {reader.source} do not fit this model; {'; '.join(listed)}."
        )
    return found


def _some(items: list[str]) -> str:
    return ", ".join(items[:4]) + (f" and {len(items) - 4} more" if len(items) > 4 else "")


def restore_weights(reader: Reader, state: State, found: dict[str, str]) -> None:
    for shard in (shard for shard in state.shards if shard.name in found):
        reader.fill(found[shard.name], shard.values, shard.offset)
    stored = reader.manifest["model"]
    for key, value in model_entries(state.model)[1].items():
        if key in found:
            reader.fill(found[key], value)
        elif key in stored and key.endswith(EXTRA_STATE):
            module = state.model.get_submodule(key.rpartition(".")[0])
            module.set_extra_state(decode(stored[key], reader.whole))


def match_training(reader: Reader, state: State, regrouped: bool) -> None:
    """Refuse a checkpoint that lacks the averages, or has another optimizer's state."""
    if not regrouped and any(f"average/{s.name}" not in reader.tensors for s in state.averages):
        raise StoreError(f"The checkpoint {reader.source} has no average of the weights.")
    if state.optimizer:
        stored = reader.manifest.get("optimizer", {"class": "no optimizer", "groups": []})
        then = stored["class"], len(stored["groups"])
        now = type(state.optimizer).__name__, len(state.optimizer.param_groups)
        if then[0] != now[0] or (then[1] != now[1] and not regrouped):
            raise StoreError(
                f"The checkpoint {reader.source} is of {then[0]} with {then[1]} parameter "
                f"group(s), not of {now[0]} with {now[1]}."
            )


def restore_training(
    reader: Reader, state: State, skip_options: Collection[str], regrouped: bool
) -> None:
    """Averages, options and state. `load_state_dict` would cast state to the parameter's dtype."""
    for shard in state.averages:
        # A weight that was frozen is its own average.
        folder = "average" if f"average/{shard.name}" in reader.tensors else "model"
        reader.fill(f"{folder}/{shard.name}", shard.values, shard.offset)
    if not state.optimizer:
        return
    optimizer, stored = state.optimizer, reader.manifest["optimizer"]
    shards = {id(shard.values): shard for shard in state.shards}
    inner = hidden.with_own_state(optimizer)
    described = [(optimizer, stored)]
    described += [
        (inner[path], held) for path, held in stored.get("inner", {}).items() if path in inner
    ]
    for held, description in described:
        groups = description["groups"]
        if not regrouped:  # else a thawed parameter needs the state that its constructor made
            held.state.clear()
        elif len(groups) != len(held.param_groups):
            groups = groups[:1] * len(held.param_groups)  # for counters, which all groups share
        held.state.update(decode(description["shared"], reader.whole))
        for group, options in zip(held.param_groups, groups, strict=True):
            for name in options.keys() - set(skip_options):
                value = decode(options[name], reader.whole)
                if isinstance(value, Tensor) and isinstance(group.get(name), Tensor):
                    value = value.to(group[name].device)
                group[name] = value
    for group in optimizer.param_groups:
        for values in group["params"]:
            shard = shards[id(values)]
            for name, value in stored["state"].get(shard.name, {}).items():
                optimizer.state[values][name] = _state_value(reader, shard, group, name, value)
    device = state.shards[0].values.device if state.shards else "cpu"
    extra = decode(stored.get("extra_state", []), lambda key: reader.whole(key).to(device))
    hidden.distribute(optimizer, extra)


def _state_value(reader: Reader, shard: Shard, group: dict[str, Any], name: str, value: Any) -> Any:
    if isinstance(value, dict) and (key := value.get("$elementwise")):
        # With the shard's own strides, which fused kernels take for granted.
        state = torch.empty_like(shard.values, dtype=reader.dtype(key))
        return reader.fill(key, state, shard.offset)
    # torch keeps its counters on the host unless a kernel has to read them.
    counter = own_name(name) in ("step", "mu_product")
    on_host = counter and not (group.get("fused") or group.get("capturable"))
    device = "cpu" if on_host else shard.values.device
    return decode(value, lambda key: reader.whole(key).to(device))
