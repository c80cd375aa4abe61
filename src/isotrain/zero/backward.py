"""Learn when a backward pass has really ended, though it nests others or raises."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol
from weakref import finalize, ref

from torch import Tensor

from .torch_internals import after_this_backward, backward_id, running_node


class Listener(Protocol):
    """Puts something in `parameter.grad` between backward passes: see guarded/gradients.py."""

    waiting: bool  # for the next pass's first gradient

    def begin(self, parameter: Tensor) -> None: ...
    def show(self) -> None: ...
    def hide(self, index: int | None = None) -> None: ...
    def forget(self) -> None: ...
    def unchanged(self) -> set[int]: ...


class BackwardWatcher(ABC):
    listener: Listener | None
    _tasks: set[int]  # backward passes whose end will call us
    _sent: set[int] | None  # the chunks that were reduced in this pass, if `exact`

    def watch_backward(self) -> None:
        task = backward_id()
        if task not in self._tasks:
            self._tasks.add(task)
            after_this_backward(callback := partial(self._on_end, task))
            if self.listener:  # a pass that raises drops its callbacks
                finalize(callback, self._on_dropped, task).atexit = False

    def _on_dropped(self, task: int) -> None:
        if task in self._tasks and self.listener:
            self.listener.show()

    def _on_end(self, task: int) -> None:
        self._tasks.discard(task)
        outer = running_node()
        following = [node for node, _ in outer.next_functions if node] if outer else []
        if not following:
            self._after_backward()
            self._sent = None
            if self.listener:
                self.listener.show()
            return

        # This pass ran inside a node of another (reentrant checkpointing), whose end is the end.
        def resume(_: object) -> None:
            self.watch_backward()
            for handle in handles:
                handle.remove()

        handles = [node.register_prehook(resume) for node in following]

    @abstractmethod
    def _after_backward(self) -> None: ...


def weakly(method: Any, *first: Any) -> Callable[..., None]:
    """A hook for autograd, which hides its references from the garbage collector."""
    owner, function = ref(method.__self__), method.__func__  # faster than a WeakMethod
    return lambda *rest: None if (alive := owner()) is None else function(alive, *first, *rest)
