"""Reads a Hugging Face model's pretrained tensors one at a time.

`from_pretrained` needs room for the whole model. This gives the same values, by applying
transformers' own tables of renamed, split and merged tensors to just the one that is asked for.
"""

import copy
import functools
import zipfile
import zlib
from collections.abc import Callable
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from isotrain.errors import UserError
from isotrain.models.hf_hub import Source
from isotrain.training.initialise import empty_parameters
from isotrain.training.seeds import generators_restored

Reader = Callable[[], Tensor]


class PretrainedWeights:
    """The tensors of `source`, by their keys in `network.state_dict()`.

    Nothing is downloaded or opened before the first read.
    """

    def __init__(self, source: Source, network: Any):
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._source, self._network = source, network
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
                f"The config of {self._source.name} ties {' and '.join(found)}, but its files "
                "hold different values for them. Add +model.config.tie_word_embeddings=false."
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
        files = self._source.weight_files()
        stored = {key: entry for file in files for key, entry in _open(file).items()}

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


class RandomWeights(PretrainedWeights):
    """The architecture's own initialisation, one tensor at a time, each from a seed of its own."""

    def __init__(self, source: Source, network: Any, construct: Callable[[], Any]):
        super().__init__(source, network)
        self._seed = torch.initial_seed()
        # A twin without values, because the rule for one module may write to those below it.
        with empty_parameters():
            self._twin = construct()

    def read(self, key: str) -> Tensor | None:
        key = self.tied[key][0]
        *path, name = key.split(".")
        above = [self._twin.get_submodule(".".join(path[:end])) for end in range(len(path) + 1)]
        if not isinstance(empty := getattr(above[-1], name), nn.Parameter):
            return empty  # a buffer, which construction has set
        value = nn.Parameter(torch.full(empty.shape, torch.nan))
        setattr(above[-1], name, value)
        with torch.no_grad(), generators_restored():
            torch.default_generator.manual_seed(zlib.crc32(f"{self._seed} {key}".encode()))
            for end in range(len(above), 0, -1):  # as transformers does: the innermost first
                owner = next(m for m in reversed(above[:end]) if hasattr(m, "_init_weights"))
                owner._init_weights(above[end - 1])
        setattr(above[-1], name, empty)
        if value.isnan().any():
            raise UserError(f"model.pretrained=false: transformers has no rule to start {key}.")
        return value.detach()


def _open(file: str) -> dict[str, tuple[Tensor, Reader]]:
    """For each stored key, a meta tensor of its shape and a function that reads it."""
    try:
        if file.endswith(".safetensors"):
            with safe_open(file, "pt", backend="pread") as handle:
                shapes = {key: handle.get_slice(key).get_shape() for key in handle.offset_keys()}
            return {
                key: (torch.empty(shape, device="meta"), functools.partial(_read, file, key))
                for key, shape in shapes.items()
            }
        tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (SafetensorError, RuntimeError, EOFError, UnpicklingError) as error:
        raise UserError(
            f"{file} is damaged or holds more than tensors ({str(error).partition('.')[0]}). "
            "Download it again; in a git clone, run `git lfs pull`."
        ) from None
    return {key: (tensor.to("meta"), tensor.detach) for key, tensor in tensors.items()}


def _read(file: str, key: str) -> Tensor:
    # Not mapped, which fails for a file that is larger than memory.
    with safe_open(file, "pt", backend="pread") as handle:
        return handle.get_tensor(key)
