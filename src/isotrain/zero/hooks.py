"""Let the model's own `zero_grad` and `load_state_dict` reach the shards.

The hooks look their optimizers up, so that a copied or pickled model takes none along.
"""

from types import MethodType
from weakref import WeakKeyDictionary, ref

from torch import nn

from .reducer import Reducer

hooked: WeakKeyDictionary[Reducer, ref[nn.Module]] = WeakKeyDictionary()


def hook_model(model: nn.Module, reducer: Reducer) -> None:
    model.zero_grad = MethodType(zero_grad, model)  # type: ignore[method-assign]
    reducer.handles.append(model.register_load_state_dict_post_hook(after_load))
    hooked[reducer] = ref(model)


def take_over(model: nn.Module, stepped: set[int], stage: int) -> None:
    """Unhook an earlier ZeroOptimizer that would compete for the same parameters."""
    everything = set(map(id, model.parameters()))
    for earlier in list(hooked):
        claimed = everything if 3 in (stage, earlier.stage) else stepped
        if any(id(p) in claimed for chunk in earlier.chunks for p in chunk.params):
            earlier.unhook()
            del hooked[earlier]


def zero_grad(model: nn.Module, set_to_none: bool = True) -> None:
    for reducer in _reducers(model):
        reducer.zero_grad(set_to_none)
    type(model).zero_grad(model, set_to_none)


def after_load(model: nn.Module, _: object) -> None:
    for reducer in _reducers(model):
        reducer.keep_edits()


def _reducers(model: nn.Module) -> list[Reducer]:
    return [reducer for reducer, owner in hooked.items() if owner() is model]
