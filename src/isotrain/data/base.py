"""How anything that a `_target_` returns becomes a checked `Data`, with a fingerprint."""

import hashlib
import inspect
import json
import logging
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, get_args

from torch.utils.data import default_collate

from isotrain.data.content import content_of, fixed_randomness
from isotrain.data.contract import Data
from isotrain.data.readers.split_names import with_role
from isotrain.data.splits import Deferred, SplitMethod, Splitter
from isotrain.data.stream import Stream, is_stream
from isotrain.data.tokenizers import Tokenizer
from isotrain.errors import UserError
from isotrain.training.order import OwnBatches

log = logging.getLogger(__name__)

IGNORE = -100  # a target that does not count, as in torch's cross_entropy


def as_data(
    built: Any,
    val_fraction: float = 0.1,
    folds: int | None = None,
    fold: int = 0,
    seed: int = 0,
    split_method: SplitMethod = "stable",
) -> Data:
    """Check a `Data`, a (train, val) pair, a mapping of splits, or a data set to cut in two.

    A stream becomes a `Stream`, which is read with `seed` if it is for training.
    """
    if split_method not in get_args(SplitMethod):
        raise UserError(f"data.split_method must be stable or shuffled, not {split_method!r}.")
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

    if data.transform_batch is None:
        data = replace(data, transform_batch=getattr(data.train, "transform_batch", None))
    data = _with_streams(data, seed)
    if isinstance(data.train, Stream):
        if folds is not None:
            raise UserError("data.folds cannot cut a stream. Return its parts as (train, val).")
        if cut and val_fraction:
            log.info("Nothing is split off a stream. For validation, return (train, val).")
        cut = False
    _check(data.train, "training set")
    if has_batches := _has_batches(data.train):
        if (cut and val_fraction) or folds is not None:
            raise UserError(
                "The training set has `batches`, which holding out a part of it would break up. "
                "Return a (train, val) pair, or set +data.val_fraction=0."
            )
    elif cut or folds is not None or fold:
        given = [data.train] if data.val is None else [data.train, data.val]
        train, val, parts = Splitter(val_fraction, folds, fold, split_method).split(given)
        own = data.fingerprint and fingerprint(data.fingerprint, *parts)
        data = replace(data, train=train, val=val, fingerprint=own)
    if isinstance(data.val, Mapping):
        if not data.val or not all(isinstance(n, str) and n and "/" not in n for n in data.val):
            raise UserError(f"Name each validation set, without a '/', not {list(data.val)[:5]}.")
        for name, part in data.val.items():
            _check(part, f"validation set '{name}'")
    elif data.val is not None:
        _check(data.val, "validation set")
    for part in named_sets(data.test).values():
        _check(part, "test set", measure=False)
    try:
        info = json.loads(json.dumps(dict(data.info), default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise UserError(
            f"The data's info must map names to numbers, strings or lists, not {data.info!r:.200}."
        ) from None
    _check_collation(data)
    content = data.fingerprint or fingerprint(content_of(data.train), content_of(data.val), info)
    if has_batches:
        data = replace(data, train=OwnBatches(data.train, seed))
        if (first := data.train.ask(0, 0)) != data.train.ask(0, 0):
            raise UserError(
                "batches(epoch, seed) gives other batches when it is called again. Draw from its "
                "arguments, or from the global generators of torch, NumPy or Python."
            )
        content = fingerprint(content, first)
    return replace(data, info=info, fingerprint=content)


def _has_batches(dataset: Any) -> bool:
    method = getattr(dataset, "batches", None)
    names = set(inspect.signature(method).parameters) if callable(method) else set()
    return len(names) == 2 or bool(names & {"epoch", "seed"})


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def named_sets(split: Any) -> dict[str, Any]:
    """A lone set has the name ""."""
    return {} if split is None else dict(split) if isinstance(split, Mapping) else {"": split}


def map_sets(function: Callable[[Any], Any], split: Any) -> Any:
    sets = {name: function(part) for name, part in named_sets(split).items()}
    return sets if isinstance(split, Mapping) else sets.get("")


def _with_streams(data: Data, seed: int) -> Data:
    def test_set(part: Any) -> Any:
        return Deferred(lambda: Stream(part, 0).held(None, "test")) if is_stream(part) else part

    return replace(
        data,
        train=Stream(data.train, seed, data.transform_batch)
        if is_stream(data.train)
        else data.train,
        val=map_sets(lambda part: Stream(part, 0) if is_stream(part) else part, data.val),
        test=map_sets(test_set, data.test),
    )


def _by_role(built: Mapping) -> dict[str, Any]:
    """The splits under `train`, `val` and `test`, whichever usual names they had."""
    names = {role: with_role(built, role) for role in ("train", "val", "test")}
    unused = [name for name in built if not any(name in found for found in names.values())]
    from_hub = isinstance(built, getattr(sys.modules.get("datasets"), "DatasetDict", ()))
    if len(names["train"]) != 1 or len(names["test"]) > 1 or (unused and not from_hub):
        raise UserError(
            f"The data has the keys {list(built)[:8]}. Return 'train', 'val' and 'test'."
        )
    if unused:
        log.info(f"The data's split(s) {', '.join(unused)} are not used.")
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
    if is_stream(dataset):  # it is checked once it is a `Stream`
        return
    if not indexed or isinstance(dataset, str | bytes | Mapping):
        raise UserError(
            f"The {role} is of type {name}. data._target_ must return a Dataset with __len__ and "
            "__getitem__, an IterableDataset, a (train, val) pair of them, or a Data."
        )
    if measure and len(dataset) == 0:
        raise UserError(f"The {role} ({name}) has no samples. Check its path and its filters.")


def _check_collation(data: Data) -> None:
    with fixed_randomness():
        samples = [data.train[0], data.train[len(data.train) - 1]]
    if data.collate is default_collate and not data.transform_batch:
        try:
            default_collate(samples)
        except (TypeError, RuntimeError) as error:
            raise UserError(
                f"The data set's samples cannot be stacked into a batch: {error}.\n"
                "Return tensors of one shape from __getitem__, or add a `collate(samples)` method."
            ) from None
