"""Reads a Hugging Face model's pretrained tensors one at a time.

`from_pretrained` needs room for the whole model. This gives the same values, by applying
transformers' own tables of renamed, split and merged tensors to just the one that is asked for.
"""

import copy
import functools
import json
import logging
import zipfile
from collections.abc import Callable
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from isotrain.errors import UserError

log = logging.getLogger(__name__)
Reader = Callable[[], Tensor]


class PretrainedWeights:
    """The tensors of `name` (a hub name or a folder), by their keys in `network.state_dict()`.

    Nothing is downloaded or opened before the first read.
    """

    def __init__(self, name: str, network: Any):
        from transformers.conversion_mapping import get_model_conversion_mapping

        self.name, self._network = name, network
        self._transforms = get_model_conversion_mapping(network)
        keys_of: dict[int, list[str]] = {}
        self.tied: dict[str, list[str]] = {}  # every key of the same tensor, this one included
        for key, tensor in network.state_dict(keep_vars=True).items():
            self.tied[key] = keys_of.setdefault(id(tensor), [])
            self.tied[key].append(key)

    def read(self, key: str) -> Tensor | None:
        """The tensor in the files' dtype, or None if they hold none for this key."""
        found = [tied for tied in self.tied.get(key, []) if tied in self._index]
        values = [self._convert(*self._index[tied])[tied] for tied in found]
        if not all(torch.equal(values[0], other) for other in values[1:]):
            raise UserError(
                f"The config of {self.name} ties {' and '.join(found)}, but its files hold "
                "different values for them. Add +model.config.tie_word_embeddings=false."
            )
        return values[0] if values else None

    def close(self) -> None:
        """Let go of the files; the next read opens them again."""
        self.__dict__.pop("_index", None)

    @functools.cached_property
    def _index(self) -> dict[str, tuple[str, Any, list[tuple[str | None, Reader]]]]:
        """For each key: the first key of its conversion, the converter if any, and the sources."""
        from transformers import core_model_loading as loading

        converters = [t for t in self._transforms if isinstance(t, loading.WeightConverter)]
        renamings = [t for t in self._transforms if isinstance(t, loading.WeightRenaming)]
        by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
        scope = (self._network.base_model_prefix, self.tied)
        stored = {key: entry for file in _files(self.name) for key, entry in _open(file).items()}

        groups: dict[str, list[tuple[str | None, str]]] = {}
        for source in sorted(stored, key=loading.dot_natural_key):
            key, pattern = loading.rename_source_key(source, renamings, converters, *scope)
            if key not in self.tied and source in self.tied:  # saved in today's layout
                key, pattern = source, None
            if key in self.tied:
                groups.setdefault(key, []).append((pattern, source))

        index = {}
        for first, group in groups.items():
            converter = by_pattern.get(group[0][0])
            # One stored tensor may become several. A rehearsal without values tells which.
            empty = [(pattern, stored[source][0].clone) for pattern, source in group]
            readers = [(pattern, stored[source][1]) for pattern, source in group]
            for key in self._convert(first, converter, empty):
                index[key] = (first, converter, readers)
        return index

    def _convert(self, first: str, converter: Any, sources: list[Any]) -> dict[str, Tensor]:
        if converter is None:
            return {first: sources[0][1]()}
        converter = copy.deepcopy(converter)
        for pattern, reader in sources:
            converter.add_tensor(first, first, pattern, reader)
        results = converter.convert(first, model=self._network, config=self._network.config)
        return {
            key: value[0] if isinstance(value, list) else value for key, value in results.items()
        }


def _files(name: str) -> list[str]:
    from transformers.utils import cached_file

    try:
        for whole in ("model.safetensors", "pytorch_model.bin"):
            for file in (whole, f"{whole}.index.json"):
                path = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
                if path and file == whole:
                    return [path]
                if path:
                    parts = set(json.loads(Path(path).read_text())["weight_map"].values())
                    return [cached_file(name, part) for part in sorted(parts)]
    except OSError as error:
        raise UserError(f"Cannot get the weights of {name}: {str(error).splitlines()[0]}") from None
    raise UserError(f"{name} has no model.safetensors or pytorch_model.bin, whole or in parts.")


def _open(file: str) -> dict[str, tuple[Tensor, Reader]]:
    """For each stored key, a meta tensor of its shape and a function that reads it."""
    try:
        if file.endswith(".safetensors"):
            with safe_open(file, "pt") as handle:
                shapes = {key: handle.get_slice(key).get_shape() for key in handle.offset_keys()}
            return {
                key: (torch.empty(shape, device="meta"), functools.partial(_read, file, key))
                for key, shape in shapes.items()
            }
        mappable = zipfile.is_zipfile(file)
        tensors = torch.load(file, "cpu", weights_only=True, mmap=mappable)
    except (SafetensorError, RuntimeError, EOFError, UnpicklingError) as error:
        raise UserError(
            f"{file} is damaged or holds more than tensors ({str(error).partition('.')[0]}). "
            "Download it again; in a git clone, run `git lfs pull`."
        ) from None
    if not mappable:
        log.warning("%s is in an old format that every rank must load whole.", file)
    return {key: (tensor.to("meta"), tensor.detach) for key, tensor in tensors.items()}


def _read(file: str, key: str) -> Tensor:
    # Opened for each tensor: a mapping that stayed open would keep every page it read resident.
    with safe_open(file, "pt") as handle:
        return handle.get_tensor(key)
