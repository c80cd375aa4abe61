"""How anything that a `_target_` returns becomes a checked `Data`, with a fingerprint."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, default_collate

from isotrain.data.contract import Data
from isotrain.data.tokenizers import Tokenizer
from isotrain.errors import UserError
from isotrain.training.seeds import generators_restored, reseed

log = logging.getLogger(__name__)

IGNORE = -100  # a target that does not count, as in torch's cross_entropy
FINGERPRINT_SAMPLES = 4096
FINGERPRINT_BYTES = 16 * 2**20


def as_data(built: Any, val_fraction: float = 0.1) -> Data:
    """Check a `Data`, a (train, val) pair or mapping, or a data set, which is split here."""
    if isinstance(built, Data):
        data = built
    elif isinstance(built, Mapping):
        if "train" not in built or not set(built) <= {"train", "val"}:
            raise UserError(f"The data has the keys {list(built)[:5]}. Return 'train' and 'val'.")
        data = _with_attributes(built["train"], built.get("val"))
    elif isinstance(built, tuple):
        if len(built) != 2:
            raise UserError(f"The data is a tuple of {len(built)}. Return a (train, val) pair.")
        data = _with_attributes(*built)
    else:
        _check(built, "data set")
        train, val = train_and_val([built], val_fraction)
        data = replace(_with_attributes(built, val), train=train)

    _check(data.train, "training set")
    if data.val is not None:
        _check(data.val, "validation set")
    try:
        info = json.loads(json.dumps(dict(data.info), default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise UserError(
            f"The data's info must map names to numbers, strings or lists, not {data.info!r:.200}."
        ) from None
    _check_collation(data)
    content = data.fingerprint or fingerprint(_content(data.train), _content(data.val), info)
    return replace(data, info=info, fingerprint=content)


def held_out(count: int, val_fraction: float) -> int:
    """How many of `count` items are for validation."""
    if not 0 <= val_fraction < 1:
        raise UserError(f"data.val_fraction must be at least 0 and below 1, not {val_fraction}.")
    return max(1, round(count * val_fraction)) if val_fraction else 0


def train_and_val(splits: Sequence[Any], val_fraction: float) -> tuple[Any, Any]:
    """Two data sets as they are, or one cut in two: at random, as files are often sorted by label.

    The run's seed plays no part, so that runs with different seeds can be compared.
    """
    if len(splits) == 2:
        return splits[0], splits[1]
    count = len(splits[0])
    held = held_out(count, val_fraction)
    if held >= count:
        raise UserError(
            f"data.val_fraction={val_fraction} leaves none of the {count} samples for training. "
            "Lower it, or add data."
        )
    order = np.random.RandomState(0).permutation(count)  # NumPy never changes this stream
    train, val = (
        Subset(splits[0], np.sort(part).tolist()) for part in (order[held:], order[:held])
    )
    return train, val or None


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _with_attributes(train: Any, val: Any) -> Data:
    # Other libraries use these names too: a Hugging Face data set has an `info` of its own.
    info, tokenizer = getattr(train, "info", None), getattr(train, "tokenizer", None)
    collate = getattr(train, "collate", None)
    return Data(
        train,
        val,
        info=dict(info) if isinstance(info, Mapping) else {},
        collate=collate if callable(collate) else default_collate,
        tokenizer=tokenizer if isinstance(tokenizer, Tokenizer) else None,
    )


def _check(dataset: Any, role: str) -> None:
    name = type(dataset).__name__
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or (isinstance(dataset, Iterable) and not indexed):
        raise UserError(
            f"The {role} is an iterable data set ({name}), whose order cannot be kept across "
            "layouts and resumes. Use a map-style one, with __len__ and __getitem__."
        )
    if not indexed or isinstance(dataset, str | bytes | Mapping):
        raise UserError(
            f"The {role} is of type {name}. data._target_ must return a Dataset with __len__ and "
            "__getitem__, a (train, val) pair of them, or a Data."
        )
    if len(dataset) == 0:
        raise UserError(f"The {role} ({name}) has no samples. Check its path and its filters.")


def _check_collation(data: Data) -> None:
    with _fixed_randomness():
        samples = [data.train[0], data.train[len(data.train) - 1]]
    if data.collate is default_collate:
        try:
            default_collate(samples)
        except (TypeError, RuntimeError) as error:
            raise UserError(
                f"The data set's samples cannot be stacked into a batch: {error}.\n"
                "Return tensors of one shape from __getitem__, or add a `collate(samples)` method."
            ) from None


def _content(dataset: Any) -> tuple[int, str] | None:
    """The length, and a hash of the samples: all of a small set, an even spread of a large one."""
    if dataset is None:
        return None

    def read(count: int) -> Iterator[bytes]:
        with _fixed_randomness():
            for index in np.linspace(0, len(dataset) - 1, min(count, len(dataset))).round():
                yield b"".join(_bytes(dataset[int(index)]))

    first = list(read(8))
    if first != list(read(8)):
        log.warning(
            "The data set gives different samples for the same seed, so runs will not repeat. Draw "
            "from the global generators of torch, NumPy or Python, which are seeded per sample."
        )
        return len(dataset), ""
    digest = hashlib.sha256()
    affordable = FINGERPRINT_BYTES // max(1, *map(len, first))
    for sample in read(min(FINGERPRINT_SAMPLES, max(8, affordable))):
        digest.update(sample)
    return len(dataset), digest.hexdigest()


def _bytes(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense()
        yield (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy().tobytes()
    elif isinstance(value, Mapping) or is_dataclass(value):
        yield from _bytes(list((value if isinstance(value, Mapping) else vars(value)).items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _bytes(item)
    elif isinstance(value, str | bytes | int | float):
        yield f"{value!a},".encode()
    elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != np.dtype(object):
        yield value.tobytes()  # NumPy arrays and Pillow images


@contextmanager
def _fixed_randomness() -> Iterator[None]:
    with generators_restored():
        reseed("fingerprint")
        yield
