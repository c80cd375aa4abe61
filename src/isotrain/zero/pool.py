"""Reuse of large CPU buffers, which glibc would otherwise scatter over an ever larger heap."""

import torch
from torch import Tensor, UntypedStorage

from .torch_internals import is_unreferenced

SMALL_BYTES = 2**16  # malloc recycles these well


class Pool:
    """Nothing is ever given back: a buffer is free again when no tensor refers to it any more.

    So a view that escaped, into autograd or into the user's hands, is never overwritten.
    """

    def __init__(self, device: torch.device, spare_bytes: int, anchor_bytes: int) -> None:
        self.device, self.spare_bytes, self.anchor_bytes = device, spare_bytes, anchor_bytes
        self._anchor: Tensor | None = None
        self._highest: Tensor | None = None
        self._storages: dict[int, list[UntypedStorage]] = {}

    @torch.inference_mode(False)  # a buffer outlives the mode that it was first needed in
    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        nbytes = numel * dtype.itemsize
        if self.device.type != "cpu" or nbytes < SMALL_BYTES:
            return torch.empty(numel, dtype=dtype, device=self.device)
        storage = next(filter(is_unreferenced, self._storages.get(nbytes, ())), None)
        if storage is None:
            self.trim()
            storage = UntypedStorage(nbytes, device=self.device)
            self._storages.setdefault(nbytes, []).append(storage)
        return torch.empty(0, dtype=dtype, device=self.device).set_(storage)

    def notice(self, gradient: Tensor) -> None:
        """Hold on to the update's highest gradient in memory, until the next update has one.

        glibc returns a free top of the heap to the system, and faulting those pages in again
        costs 4% of an update. It cannot return what lies below a block in use.
        """
        higher = self._highest is None or gradient.data_ptr() > self._highest.data_ptr()
        if self.device.type == "cpu" and gradient.nbytes <= self.anchor_bytes and higher:
            self._highest = gradient

    def end_update(self) -> None:
        if self._highest is not None:
            self._anchor, self._highest = self._highest, None
        self.trim()  # the next pass's activations need the room that the gradients had

    def trim(self) -> None:
        """Let go of the free buffers beyond the allowance."""
        spare = 0
        for nbytes, storages in self._storages.items():
            for storage in list(filter(is_unreferenced, storages)):
                if spare + nbytes > self.spare_bytes:
                    storages.remove(storage)
                else:
                    spare += nbytes
