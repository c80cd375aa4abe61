"""Keep gathered weights out of autograd's graph: it saves where they lie, not their values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from .chunk import Chunk
from .torch_internals import active_saved_tensor_hooks, has_storage, storage_id, version, view_base


class Address(NamedTuple):
    chunk: Chunk
    gather: Callable[[Chunk], None]
    geometry: tuple[Any, Any, Any]  # size, stride and offset
    cast: tuple[int, torch.dtype] | None = None  # in a cast of this slot, not in the chunk


class SavedWeights:
    def __init__(self, chunks: list[Chunk], gather: Callable[[Chunk], None]) -> None:
        self.gathered: dict[int, Chunk] = {}  # by the address of their storage
        self._gather = gather
        self._slots = {id(p): (c, index) for c in chunks for index, p in enumerate(c.params)}

    def hooks(self) -> saved_tensors_hooks:
        outer = active_saved_tensor_hooks()
        if outer is None or outer[1] is _unpack:  # perhaps of another optimizer on the same block
            pack = outer[0] if outer else _with_version
            return saved_tensors_hooks(lambda t: self._locate(t) or pack(t), _unpack)
        # Checkpointing must see all that is saved. It gets aliases, which outlive the block's exit.
        pack, unpack = outer
        return saved_tensors_hooks(
            lambda t: pack(t.detach() if isinstance(t, nn.Parameter) else t), unpack
        )

    def forget(self, chunk: Chunk) -> None:
        del self.gathered[storage_id(chunk.flat)]
        for parameter in chunk.params:
            del self._slots[id(parameter)]

    def _locate(self, tensor: Tensor) -> Address | None:
        if type(tensor) not in (Tensor, nn.Parameter) or not has_storage(tensor):
            return None
        chunk = self.gathered.get(storage_id(tensor))
        if chunk and tensor.dtype == chunk.spec.dtype and not (tensor.is_conj() or tensor.is_neg()):
            return Address(chunk, self._gather, _geometry(tensor))
        # Autocast's copies of the weights would add up to half the model.
        base = view_base(tensor)
        if tensor.itemsize == 2 and tensor.dtype == base.dtype and version(base) == 0:
            node = base.grad_fn
            if node is not None and node.name() == "ToCopyBackward0":
                source = getattr(node.next_functions[0][0], "variable", None)
                chunk, index = self._slots.get(id(source), (None, 0))
                if chunk and (base.device, base.stride()) == (
                    chunk.own.device,
                    chunk.spec.slots[index].stride,
                ):
                    return Address(chunk, self._gather, _geometry(tensor), (index, tensor.dtype))
        return None


def _with_version(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), version(tensor)


def _unpack(saved: Any) -> Tensor:
    if isinstance(saved, Address):
        saved.gather(saved.chunk)
        if saved.cast is None:
            return saved.chunk.flat.data.as_strided(*saved.geometry)  # a version of its own
        index, dtype = saved.cast
        return saved.chunk.views[index].to(dtype, copy=True).as_strided(*saved.geometry)
    tensor, saved_version = saved
    if version(tensor) != saved_version:  # with hooks in place, autograd no longer checks this
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            f"inplace operation: a {tensor.dtype} tensor of shape {list(tensor.shape)}"
        )
    return tensor


def _geometry(tensor: Tensor) -> tuple[Any, Any, Any]:
    return tensor.size(), tensor.stride(), tensor.storage_offset()
