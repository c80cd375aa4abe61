"""Optimizer state that lies outside `optimizer.state`.

Wrappers such as Lookahead hold other optimizers, and counters or copies of the weights that only
their own `state_dict()` shows. What belongs to a parameter joins that parameter's state under a key
with a prefix, so it is cut and loaded like the rest: `base$exp_avg` is `exp_avg` of the optimizer
in the attribute `base`, and `0$` is the parameter's item of the first entry of `extra_state`.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..torch_internals import tree_leaves
from .files import StoreError

SEPARATOR = "$"
ByParameter = dict[Tensor, dict[str, Any]]


def inner_optimizers(optimizer: Optimizer, seen: set[int] | None = None) -> dict[str, Optimizer]:
    """Those in its attributes, at any depth, by their paths."""
    seen = seen or {id(optimizer)}
    found: dict[str, Optimizer] = {}
    for name, value in vars(optimizer).items():
        items = value.items() if isinstance(value, dict) else [("", value)]
        for key, item in enumerate(value) if isinstance(value, list | tuple) else items:
            if isinstance(item, Optimizer) and id(item) not in seen:
                seen.add(id(item))
                path = f"{name}.{key}".rstrip(".")
                below = inner_optimizers(item, seen)
                found |= {path: item} | {f"{path}.{rest}": deep for rest, deep in below.items()}
    return found


def with_own_state(optimizer: Optimizer) -> dict[str, Optimizer]:
    inner = inner_optimizers(optimizer).items()
    return {path: held for path, held in inner if held.state is not optimizer.state}


def collect(optimizer: Optimizer, sharded: bool) -> tuple[ByParameter, list[list[Any]]]:
    """Each parameter's whole state, and `state_dict`'s other entries as [path, form, value]."""
    params = _parameters(optimizer)
    states: ByParameter = {p: dict(optimizer.state.get(p, {})) for p in params}
    for path, inner in with_own_state(optimizer).items():
        for p in (key for key in inner.state if isinstance(key, Tensor)):
            if p not in states:
                raise StoreError(
                    f"{type(optimizer).__name__}.{path} steps copies of the parameters, so its "
                    "state cannot be stored by their names."
                )
            states[p] |= {f"{path}{SEPARATOR}{k}": v for k, v in inner.state[p].items()}
    extra: list[list[Any]] = []
    for keys, value in _other_entries(optimizer):
        form, items = _by_parameter(value, optimizer)
        for p, item in items:
            parts = item if isinstance(item, dict) else {"": item}
            states[p] |= {f"{len(extra)}{SEPARATOR}{k}": v for k, v in parts.items()}
        loose = form is None and any(isinstance(x, Tensor) and x.ndim for x in tree_leaves(value))
        if loose and sharded:
            raise StoreError(
                f"{type(optimizer).__name__}.state_dict() has tensors under {'.'.join(keys)} that "
                "belong to no parameter. Keep them in its `state`, or do not shard (ddp)."
            )
        extra.append([keys, form, None if form else value])
    return states, extra


def distribute(optimizer: Optimizer, extra: list[list[Any]]) -> None:
    """Undo `collect`, once `optimizer.state` holds each parameter's whole state."""
    inner = with_own_state(optimizer)
    taken: dict[str, ByParameter] = defaultdict(lambda: defaultdict(dict))
    for p in (p for p in _parameters(optimizer) if p in optimizer.state):
        for key in [key for key in optimizer.state[p] if isinstance(key, str)]:
            path, separator, name = key.partition(SEPARATOR)
            if separator and (path in inner or path.isdecimal()):
                taken[path][p][name] = optimizer.state[p].pop(key)
    for path, held in inner.items():
        held.state.update(taken[path])
    if not extra:
        return
    whole = optimizer.state_dict()
    for number, (keys, form, value) in enumerate(extra):
        node = whole
        for key in keys[:-1]:
            node = node.setdefault(key, {})
        items = {p: parts.get("", parts) for p, parts in taken[str(number)].items()}
        node[keys[-1]] = _in_form(form, items, optimizer) if form else value
    optimizer.load_state_dict(whole)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _other_entries(optimizer: Optimizer) -> Iterator[tuple[list[str], Any]]:
    """What an overridden `state_dict` holds besides the optimizers' `state` and `param_groups`."""
    everyone = [optimizer, *inner_optimizers(optimizer).values()]
    known = {id(held.state) for held in everyone} | {id(held.param_groups) for held in everyone}
    known |= {id(state) for held in everyone for state in held.state.values()}

    def walk(node: dict, keys: list[str]) -> Iterator[tuple[list[str], Any]]:
        for key, value in node.items():
            usual = key == "param_groups" or (key == "state" and "param_groups" in node)
            is_dict = isinstance(value, dict)
            if usual or id(value) in known or (is_dict and set(map(id, value.values())) <= known):
                continue
            if is_dict and all(isinstance(name, str) for name in value):
                yield from walk(value, [*keys, key])
            elif not (isinstance(value, list) and value and all(map(_is_state_dict, value))):
                yield [*keys, key], value

    if type(optimizer).state_dict is not Optimizer.state_dict:
        yield from walk(optimizer.state_dict(), [])


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"state", "param_groups"}


def _by_parameter(value: Any, optimizer: Optimizer) -> tuple[str | None, list[tuple[Tensor, Any]]]:
    """How a container holds one item for each parameter, if it does, and those items."""
    params, groups = _parameters(optimizer), optimizer.param_groups
    if isinstance(value, dict):
        for form, keys in _keys(params).items():
            by_key = dict(zip(keys, params, strict=True))
            if all(key in by_key for key in value):
                return form, [(by_key[key], item) for key, item in value.items()]
    if not isinstance(value, list):
        return None, []
    form = "list"
    if [len(x) if isinstance(x, list) else None for x in value] == [
        len(g["params"]) for g in groups
    ]:
        form, value = "groups", [item for items in value for item in items]
    if len(value) == len(params) and all(isinstance(item, Tensor | dict | None) for item in value):
        return form, list(zip(params, value, strict=True))
    return None, []


def _keys(params: list[Tensor]) -> dict[str, list[Any]]:
    return {"tensor": params, "index": list(range(len(params))), "id": list(map(id, params))}


def _in_form(form: str, items: dict[Tensor, Any], optimizer: Optimizer) -> Any:
    params = _parameters(optimizer)
    if form == "list":
        return [items.get(p) for p in params]
    if form == "groups":
        return [[items.get(p) for p in group["params"]] for group in optimizer.param_groups]
    return {key: items[p] for key, p in zip(_keys(params)[form], params, strict=True) if p in items}
