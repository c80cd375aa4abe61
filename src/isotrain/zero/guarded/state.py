"""`optimizer.state` is keyed by shards. Let code that asks for a parameter not miss in silence."""

from collections import defaultdict
from collections.abc import MutableMapping
from typing import Any, NoReturn

from torch import Tensor

from ..errors import ZeroError
from ..store.hidden import inner_optimizers

# By a parameter's id: its name, and this rank's shard of it, if any.
Keys = dict[int, tuple[str, Tensor | None]]


def translate_state(optimizer: Any, keys: Keys, whole: bool) -> None:
    """Give it, and the optimizers that it wraps, a `State`. Those that shared one still do."""
    made: dict[int, tuple[State, dict]] = {}
    for held in [optimizer, *inner_optimizers(optimizer).values()]:
        state = vars(held).get("state")
        if type(state) is defaultdict and state.default_factory is dict:
            held.state = made.setdefault(id(state), (State(state, keys, whole), state))[0]


class State(defaultdict):
    """A parameter's state can always be reset. It can be read only if one rank holds all."""

    def __init__(self, state: dict, keys: Keys, whole: bool) -> None:
        super().__init__(dict, state)
        self._keys, self._whole = keys, whole

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())

    def copy(self) -> Any:
        return defaultdict(dict, self)

    __copy__ = copy

    def __missing__(self, key: Any) -> Any:
        if id(key) not in self._keys:
            return super().__missing__(key)
        return self[self._keys[id(key)][1]] if self._whole else _Sharded(self, key, self._name(key))

    def __contains__(self, key: Any) -> bool:
        if id(key) not in self._keys:
            return super().__contains__(key)
        shard = self._keys[id(key)][1]
        return len(self) > 0 if shard is None else shard in self

    def __setitem__(self, key: Any, value: Any) -> None:
        if id(key) not in self._keys:
            super().__setitem__(key, value)
        elif self._whole:
            self[self._keys[id(key)][1]] = value
        elif value:
            _refuse(self._name(key))
        else:
            del self[key]

    def __delitem__(self, key: Any) -> None:
        if id(key) in self._keys:
            super().pop(self._keys[id(key)][1], None)
        else:
            super().__delitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return default if key not in self else self[key]  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:
        if id(key) not in self._keys:
            return super().pop(key, *default)
        value = self[key]
        del self[key]
        return value

    def _name(self, parameter: Tensor) -> str:
        return self._keys[id(parameter)][0]


class _Sharded(MutableMapping):
    """One parameter's state, of which this rank has a part at most."""

    def __init__(self, state: State, parameter: Tensor, name: str) -> None:
        self._state, self._parameter, self._name = state, parameter, name

    def clear(self) -> None:
        del self._state[self._parameter]

    def _use(self, *_: Any) -> Any:
        _refuse(self._name)

    __getitem__ = __setitem__ = __delitem__ = __iter__ = __len__ = _use


def _refuse(name: str) -> NoReturn:
    raise ZeroError(
        f"The optimizer's state for {name} is sharded. Reset it with optimizer.state.pop(parameter)"
        ", or use this rank's part: optimizer.state[shard.values] for shard in optimizer.shards()."
    )
