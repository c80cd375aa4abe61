"""Let the model's own methods reach the shards, and keep all of that out of its copies."""

import copy
from contextlib import ExitStack
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import Tensor, UntypedStorage, nn

from .errors import ZeroError
from .guard import is_guarded
from .reducer import Reducer
from .torch_internals import HOOKS, PARAMETERS, parameter_slots

hooked: WeakKeyDictionary[Reducer, ref[nn.Module]] = WeakKeyDictionary()
_ours: set[int] = set()  # the ids of all hooks that were added, whose optimizers may be gone
_slices: WeakValueDictionary[tuple, UntypedStorage] = WeakValueDictionary()


def hook_model(model: nn.Module, reducer: Reducer) -> None:
    model.zero_grad = MethodType(zero_grad, model)  # type: ignore[method-assign]
    reducer.handles.append(model.register_load_state_dict_post_hook(after_load))
    reducer.handles.append(model.register_state_dict_pre_hook(before_state_dict))
    chunked = {id(p) for chunk in reducer.chunks for p in chunk.params}
    for module in model.modules():
        if not chunked.isdisjoint(map(id, parameter_slots(module).values())):
            _ours.add(module.register_state_dict_post_hook(after_state_dict).id)
    _ours.update(handle.id for handle in reducer.handles)
    for module in model.modules():
        if any(not _ours.isdisjoint(vars(module)[hooks]) for hooks in HOOKS):
            vars(module)["__getstate__"] = MethodType(plain_state, module)
    hooked[reducer] = ref(model)


def take_over(stepped: set[int]) -> set[int]:
    """Take parameters from earlier ZeroOptimizers. Returns those that they still hold."""
    for earlier in list(hooked):
        if earlier.steps_any(stepped):
            earlier.unhook()
            del hooked[earlier]
        else:
            earlier.give_up(stepped)
    return sharded()


def sharded() -> set[int]:
    return {id(p) for reducer in hooked for chunk in reducer.chunks for p in chunk.params}


def zero_grad(model: nn.Module, set_to_none: bool = True) -> None:
    for reducer in _reducers(model):
        reducer.zero_grad(set_to_none)
    type(model).zero_grad(model, set_to_none)


def after_load(model: nn.Module, _: object) -> None:
    for reducer in _reducers(model):
        with ExitStack() as undo:
            reducer.keep_edits(undo)


def before_state_dict(model: nn.Module, prefix: str, keep_vars: bool) -> None:
    for reducer in _reducers(model):
        if reducer.listener and not keep_vars:
            reducer.check_published()


def after_state_dict(module: nn.Module, state: dict, prefix: str, _: object) -> None:
    """Savers take tensors with one storage for tied. So each gets its own, over the same memory."""
    for key in (prefix + name for name in parameter_slots(module)):
        value = state.get(key)
        if type(value) is not Tensor or value.is_meta or not _is_part(value):
            continue
        start, where = value.storage_offset() * value.itemsize, (value.data_ptr(), value.nbytes)
        storage = _slices.setdefault(where, value.untyped_storage()[start : start + value.nbytes])
        state[key] = value.new_empty(0).set_(storage, 0, value.shape, value.stride())


def plain_state(module: nn.Module) -> dict[str, Any]:
    """What `copy.deepcopy` and `torch.save` take from a module."""
    state = dict(getattr(type(module), "__getstate__", vars)(module))
    state.pop("__getstate__", None)
    if getattr(state.get("zero_grad"), "__func__", None) is zero_grad:
        del state["zero_grad"]
    for name in state.keys() & HOOKS:
        kept = (item for item in state[name].items() if item[0] not in _ours)
        state[name] = type(state[name])(kept)
    guarded = any(map(is_guarded, parameter_slots(module).values()))
    if guarded and any(reducer.peers.everyone.size > 1 for reducer in hooked):
        state[PARAMETERS] = _CopiedOnly(state[PARAMETERS])
    return state


class _CopiedOnly(dict):
    """One rank alone saves, as a rule, and would wait in vain for the others' shards."""

    def __deepcopy__(self, memo: dict) -> dict:
        return {name: copy.deepcopy(value, memo) for name, value in self.items()}

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ZeroError(
            "At stage 3 no rank holds the whole model to save. Call copy.deepcopy(model) or "
            "optimizer.full_model_state_dict() on all ranks, and save the result on rank 0."
        )


def _is_part(value: Tensor) -> bool:
    """Whether it is dense, and less than all of its storage."""
    if value.layout != torch.strided or not 0 < value.nbytes < value.untyped_storage().nbytes():
        return False
    reach = sum((n - 1) * stride for n, stride in zip(value.shape, value.stride(), strict=True))
    return reach + 1 == value.numel()


def _reducers(model: nn.Module) -> list[Reducer]:
    return [reducer for reducer, owner in hooked.items() if owner() is model]
