"""Give the wrapper the inner optimizer's attributes and methods, and the model what those write."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from typing import Any
from weakref import ref

import torch
from torch.optim import Optimizer

from ..backward import weakly
from ..chunk import Chunk
from ..inner import WatchedShard
from ..negotiation import REFRESH
from ..peers import Peers
from ..reducer import Reducer
from .gradients import Gradients
from .state import Keys, translate_state


class Facade(Optimizer):
    inner: Optimizer
    _chunks: list[Chunk]
    _peers: Peers
    _reducer: Reducer
    _keys: Keys
    _inside = False  # one of the inner optimizer's methods is running

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "inner" not in vars(self):
            raise AttributeError(f"ZeroOptimizer has no attribute {name!r}")
        if name == "state":
            self._translate_state()
        value = getattr(self.inner, name)
        return wraps(value)(partial(self.call_inner, value)) if inspect.ismethod(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if not own and hasattr(vars(self).get("inner"), name):
            setattr(self.inner, name, value)
        else:
            super().__setattr__(name, value)

    def call_inner(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Run one of the inner optimizer's methods, and give the model what it wrote."""
        if self._inside:
            return method(*args, **kwargs)
        if method.__name__ == "zero_grad":
            return self.zero_grad(*args, **kwargs)
        with ExitStack() as undo:
            if not any(chunk.unpublished for chunk in self._chunks):
                self._reducer.keep_edits(undo)
            with self._running_inner():
                result = method(*args, **kwargs)
            written = any(chunk.unpublished for chunk in self._chunks)
            if method.__name__ in ("train", "eval"):  # a rank without state writes nothing
                self._reducer.barrier(REFRESH)
                flag = torch.tensor([written or not self._reducer.listener], device="cpu")
                written = bool(self._peers.everyone.maximum(flag.int())())
            if written:
                undo.pop_all()
                self.refresh()
        return result

    def _guard(self) -> None:
        self._reducer.listener = Gradients(self._reducer)
        for shard in (shard for chunk in self._chunks for _, shard in chunk.shards):
            shard.values.__class__ = WatchedShard
        self._translate_state()
        with suppress(AttributeError):  # wrappers often skip the base class's constructor
            self.inner.register_load_state_dict_post_hook(weakly(self._translate_state))
        # The loop may still hold the optimizer that it built.
        for name in ("train", "eval", "zero_grad"):
            if inspect.ismethod(method := getattr(self.inner, name, None)):
                setattr(self.inner, name, wraps(method)(partial(_redirect, ref(self), method)))

    def _translate_state(self, _: object = None) -> None:
        if self._keys:
            translate_state(self.inner, self._keys, whole=self._peers.size == 1)

    @contextmanager
    def _running_inner(self) -> Iterator[None]:
        self._inside = True
        try:
            yield
        finally:
            self._inside = False


def _redirect(zero: ref[Facade], method: Any, *args: Any, **kwargs: Any) -> Any:
    alive = zero()
    return alive.call_inner(method, *args, **kwargs) if alive else method(*args, **kwargs)
