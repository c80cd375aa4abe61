"""`init_skip` and `init_rename`: start from weights that fit the model only in part."""

import itertools
import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from isotrain.config.schema import names
from isotrain.zero.store import Reader, State, StoreError
from isotrain.zero.store.restore import EXTRA_STATE
from isotrain.zero.store.share import model_entries, tensor_key

log = logging.getLogger(__name__)

EVERYTHING = "*"  # as a prefix: that of every name


def adapt(
    skip: Sequence[str], rename: Mapping[str, str | list[str]], reader: Reader, state: State
) -> set[str]:
    """Rename and drop the reader's weights. Returns the model's names that stay fresh."""
    source = reader.manifest["model"]
    if idle := [old for old in rename if not any(_is_under(old, name) for name in source)]:
        raise StoreError(f"init_rename: no name starts with '{idle[0]}'. It has {_brief(source)}.")
    stored = {}
    for name, value in source.items():
        for new in _renamed(name, rename):
            if new in stored:
                raise StoreError(f"init_rename gives two tensors the name {new}.")
            stored[new] = value

    parameters, others = model_entries(state.model)
    wanted = parameters | {key: key for key in others if not key.endswith(EXTRA_STATE)}
    if not (skip or rename) and wanted.keys().isdisjoint(stored):
        _suggest_rename(stored, wanted)
    for pattern in skip:
        if not any(names(pattern, name) for name in (*stored, *wanted)):
            raise StoreError(
                f"init_skip: '{pattern}' matches no tensor. The model has {_brief(wanted)}, and "
                f"init_from has {_brief(stored)}."
            )
    skipped = {name for name in (*stored, *wanted) if any(names(one, name) for one in skip)}
    reader.manifest["model"] = kept = {n: value for n, value in stored.items() if n not in skipped}
    # A tied weight is loaded if any of its names is.
    loaded = {name: tensor_key(kept[key]) for key, name in wanted.items() if key in kept}
    fresh = {name for key, name in wanted.items() if key in skipped and name not in loaded}
    if loaded.keys() | fresh == set(wanted.values()):  # else the refusal follows
        size = sum(math.prod(reader.tensors[key]["shape"]) for key in loaded.values() if key)
        unused = skipped - wanted.keys()
        log.info(
            f"init_from: loading {len(loaded)} tensors ({size:,} values): {_brief(loaded)}. "
            f"Fresh: {_brief(sorted(fresh))}."
            + f" Left out: {_brief(sorted(unused))}."
            * bool(unused)
        )
    return fresh


@torch.no_grad()
def fill_from(value_of: Callable[[str], Tensor | None], state: State) -> None:
    """For a model that computes each of its tensors from the source. None leaves one fresh."""
    for shard in (*state.shards, *state.averages):
        if (value := value_of(shard.name)) is not None:
            part = value.flatten()[shard.offset : shard.offset + shard.values.numel()]
            shard.values.copy_(part.view(shard.values.shape))
    for name, buffer in state.model.named_buffers():
        if (value := value_of(name)) is not None:
            buffer.copy_(value)


def _suggest_rename(stored: Collection[str], wanted: Collection[str]) -> None:
    """Wrappers, such as DDP's and Lightning's, put a prefix before every name."""
    for name, other in itertools.product(itertools.islice(stored, 1), wanted):
        old, new = name.split("."), other.split(".")
        while old and new and old[-1] == new[-1]:
            del old[-1], new[-1]
        before, after = ".".join(old) or EVERYTHING, ".".join(new) or EVERYTHING
        if all(_renamed(one, {before: after})[0] in wanted for one in stored):
            raise StoreError(
                f"init_from names its weights {name} and so on, where the model has {other}. "
                f"Add 'init_rename={{{before}:{after}}}'."
            )


def _is_under(prefix: str, name: str) -> bool:
    return prefix == EVERYTHING or f"{name}.".startswith(f"{prefix.rstrip('.')}.")


def _renamed(name: str, rename: Mapping[str, str | list[str]]) -> list[str]:
    """By the longest prefix that fits. It may map to several."""
    if not (fitting := [old for old in rename if _is_under(old, name)]):
        return [name]
    old = max(fitting, key=lambda prefix: len(prefix.strip(EVERYTHING)))
    rest, new = name.removeprefix(old.strip(EVERYTHING)).lstrip("."), rename[old]
    return [
        f"{one.strip('*.')}.{rest}".strip(".") for one in ([new] if isinstance(new, str) else new)
    ]


def _brief(listed: Iterable[str], most: int = 8) -> str:
    """The names, cut back to the modules above them until they are few."""
    full = list(listed)
    for depth in range(max((name.count(".") for name in full), default=0) + 1, 0, -1):
        parts = (name.split(".") for name in full)
        short = list(dict.fromkeys(".".join(p[:depth] + ["*"] * (len(p) > depth)) for p in parts))
        if len(short) <= most:
            break
    return ", ".join(short[:most]) + ", ..." * (len(short) > most) or "nothing"
