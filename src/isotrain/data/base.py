"""How anything that a `_target_` returns becomes a checked `Data`, with a fingerprint."""

import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate

from isotrain.data.contract import Data
from isotrain.data.readers.split_names import with_role
from isotrain.data.splits import fold_key, held_out, train_and_val
from isotrain.data.tokenizers import Tokenizer
from isotrain.errors import UserError
from isotrain.training.seeds import generators_restored, reseed

__all__ = ["IGNORE", "as_data", "fingerprint", "held_out", "train_and_val"]

log = logging.getLogger(__name__)

IGNORE = -100  # a target that does not count, as in torch's cross_entropy
FINGERPRINT_SAMPLES = 4096
FINGERPRINT_BYTES = 16 * 2**20


def as_data(built: Any, val_fraction: float = 0.1, folds: int | None = None, fold: int = 0) -> Data:
    """Check a `Data`, a (train, val) pair, a mapping of splits, or a data set to cut in two."""
    if isinstance(built, Data):
        data, cut = built, False
    elif isinstance(built, Mapping):
        splits = _by_role(built)
        data = replace(
            _with_attributes(splits["train"], splits.get("val")), test=splits.get("test")
        )
        cut = splits.keys() == {"train", "test"}
    elif isinstance(built, tuple):
        if len(built) != 2:
            raise UserError(f"The data is a tuple of {len(built)}. Return a (train, val) pair.")
        data, cut = _with_attributes(*built), False
    else:
        _check(built, "data set")
        data, cut = _with_attributes(built, None), True

    _check(data.train, "training set")
    if cut or folds is not None or fold:
        given = [data.train] if data.val is None else [data.train, data.val]
        train, val = train_and_val(given, val_fraction, folds, fold)
        own = data.fingerprint and fingerprint(data.fingerprint, *fold_key(folds, fold))
        data = replace(data, train=train, val=val, fingerprint=own)
    if isinstance(data.val, Mapping):
        if not data.val or not all(isinstance(n, str) and n and "/" not in n for n in data.val):
            raise UserError(f"Name each validation set, without a '/', not {list(data.val)[:5]}.")
        for name, part in data.val.items():
            _check(part, f"validation set '{name}'")
    elif data.val is not None:
        _check(data.val, "validation set")
    if data.test is not None:
        _check(data.test, "test set", measure=False)
    try:
        info = json.loads(json.dumps(dict(data.info), default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise UserError(
            f"The data's info must map names to numbers, strings or lists, not {data.info!r:.200}."
        ) from None
    _check_collation(data)
    content = data.fingerprint or fingerprint(_content(data.train), _content(data.val), info)
    return replace(data, info=info, fingerprint=content)


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _by_role(built: Mapping) -> dict[str, Any]:
    """The splits under `train`, `val` and `test`, whichever usual names they had."""
    names = {role: with_role(built, role) for role in ("train", "val", "test")}
    unused = [name for name in built if not any(name in found for found in names.values())]
    from_hub = any(kind.__name__ == "DatasetDict" for kind in type(built).__mro__)
    if len(names["train"]) != 1 or len(names["test"]) > 1 or (unused and not from_hub):
        raise UserError(
            f"The data has the keys {list(built)[:8]}. Return 'train', 'val' and 'test'."
        )
    if unused:
        log.warning(f"The data's split(s) {', '.join(unused)} are not used.")
    if from_hub:
        built = {name: _as_tensors(part) for name, part in built.items()}
    return {
        role: built[found[0]] if len(found) == 1 else {name: built[name] for name in found}
        for role, found in names.items()
        if found
    }


def _as_tensors(dataset: Any) -> Any:
    """A Hugging Face data set gives lists, which torch would collate across the samples."""
    scalars = all(type(f).__name__ in ("Value", "ClassLabel") for f in dataset.features.values())
    return dataset if scalars or dataset.format["type"] else dataset.with_format("torch")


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


def _check(dataset: Any, role: str, measure: bool = True) -> None:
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
    if measure and len(dataset) == 0:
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


def _content(dataset: Any) -> Any:
    """The length, and a hash of the samples: all of a small set, an even spread of a large one."""
    if dataset is None:
        return None
    if isinstance(dataset, Mapping):
        return {name: _content(part) for name, part in dataset.items()}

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
