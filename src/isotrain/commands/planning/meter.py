"""Run torch code on tensors that have shapes but no values, and count the bytes that are alive."""

import contextlib
import logging
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from isotrain.zero.torch_internals import (
    FakeTensor,
    TorchDispatchMode,
    fake_tensor_mode,
    operator_schema,
    storage_id,
    tree_leaves,
    tree_map_only,
)

aten = torch.ops.aten
SMALL_BYTES = 2**26
_CPU = torch.device("cpu")


class Meter(TorchDispatchMode):
    """Whatever depends on a fake tensor is fake. The rest, such as a mask, is real while small.

    So a model that branches on its batch takes the path that it will take in training.
    """

    def __init__(self) -> None:
        super().__init__()
        self._mode = fake_tensor_mode()
        self.sizes: dict[int, int] = {}  # of the living storages
        self.live = self.peak = 0
        logging.getLogger(FakeTensor.__module__).disabled = True  # it logs each error it raises

    def fake(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return FakeTensor(self._mode, torch.empty(shape, dtype=dtype, device="meta"), _CPU)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return _CPU
        inputs = tensors((args, kwargs))
        result = self.run(func, inputs, args, kwargs or {})
        outputs, given = tensors(result), set(map(storage_id, inputs))
        for tensor in outputs:
            if (key := storage_id(tensor)) not in given and key not in self.sizes:
                self.sizes[key] = tensor.untyped_storage().nbytes()
                self.live += self.sizes[key]
                weakref.finalize(tensor.untyped_storage(), self._free, key)
        self.peak = max(self.peak, self.live + _workspace(func, inputs, outputs))
        self.saw(func, inputs, outputs)
        return result

    def run(self, func: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        real = not any(isinstance(tensor, FakeTensor) for tensor in inputs)
        if real and not operator_schema(func).is_mutable and not func.is_view:
            try:  # a rehearsal, to learn the size
                with self._mode:
                    rehearsed = func(*args, **kwargs)
                if nbytes(rehearsed) > SMALL_BYTES:
                    return rehearsed
            except Exception:  # it needs the values, and has them
                pass
        elif not real and operator_schema(func).is_mutable:
            args = tree_map_only(Tensor, self._as_fake, args)
        return func(*args, **kwargs)

    def saw(self, func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Called after each operation."""

    def _as_fake(self, tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, FakeTensor) else self.fake(tensor.shape, tensor.dtype)

    def _free(self, key: int) -> None:
        self.live -= self.sizes.pop(key)


def _workspace(func: Any, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """Convolution kernels copy their operands into a memory format of their own."""
    if func is aten.convolution.default:
        return nbytes(inputs[:2]) + nbytes(outputs)
    return nbytes(inputs) if func is aten.convolution_backward.default else 0


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an attribute another value for a while."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def nbytes(tree: Any) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors(tree))
