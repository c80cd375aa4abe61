"""Weights in the files of `torch.save` and of Lightning. Nothing in them is run."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isotrain.zero.store.files import Reader, StoreError
from isotrain.zero.store.share import DTYPE_CODES


def is_pickled(source: Path) -> bool:
    return source.is_file() and source.suffix.lower() in (".pt", ".pth", ".ckpt", ".bin")


class PickledReader(Reader):
    def __init__(self, source: Path) -> None:
        self.source, self._weights = source, _weights_in(_load(source))
        if not self._weights:
            raise StoreError(f"{source} holds no state_dict. Save model.state_dict() instead.")
        self.tensors = {
            name: {"dtype": DTYPE_CODES[tensor.dtype], "shape": list(tensor.shape)}
            for name, tensor in self._weights.items()
        }
        self.manifest = {"model": {name: {"$tensor": name} for name in self._weights}}

    @torch.no_grad()
    def fill(self, key: str, target: Tensor, offset: int = 0) -> Tensor:
        part = self._weights[key].flatten()[offset : offset + target.numel()]
        return target.copy_(part.view(target.shape))


class _Skipped:
    """Takes the place of whatever else the file would build, such as its hyperparameters."""

    def __init__(self, *arguments: Any) -> None: ...
    def __setstate__(self, state: Any) -> None: ...


def _load(file: Path) -> Any:
    zipped = zipfile.is_zipfile(file)  # the format before torch 1.6 cannot be mapped or scanned
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipped else []
        with torch.serialization.safe_globals([(_Skipped, name) for name in names]):
            return torch.load(file, "cpu", weights_only=True, mmap=zipped)
    except (pickle.UnpicklingError, RuntimeError, ValueError, LookupError, EOFError) as error:
        raise StoreError(
            f"{file} is damaged, or cannot be read without running code in it "
            f"({type(error).__name__}). If you trust it, load it yourself and save only its "
            "state_dict."
        ) from None


def _weights_in(content: Any) -> dict[str, Tensor]:
    """If it holds several state dicts, each name begins with its dict's key."""
    if not isinstance(content, dict):
        return {}
    if "pytorch-lightning_version" in content:
        content = content.get("state_dict", {})
    inner = {key: _tensors(value) for key, value in content.items() if isinstance(value, dict)}
    inner = {key: weights for key, weights in inner.items() if weights}
    if len(inner) == 1 and not any(isinstance(key, str) and "." in key for key in content):
        return next(iter(inner.values()))
    nested = {f"{key}.{name}": x for key, weights in inner.items() for name, x in weights.items()}
    return nested or _tensors(content)


def _tensors(values: dict) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in values.items()
        if isinstance(name, str) and isinstance(value, Tensor) and value.dtype in DTYPE_CODES
    }
