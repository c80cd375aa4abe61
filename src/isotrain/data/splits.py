"""Holding out a part of the data, and a test split that waits until it is asked for."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from torch.utils.data import Subset

from isotrain.data import origin
from isotrain.errors import UserError

log = logging.getLogger(__name__)

SplitMethod = Literal["stable", "shuffled"]


@dataclass(frozen=True)
class Splitter:
    """The keys of `data` that decide what is held out.

    The run's seed plays no part, so that runs with different seeds can be compared.
    """

    val_fraction: float = 0.1
    folds: int | None = None
    fold: int = 0
    split_method: SplitMethod = "stable"
    keep_overlap: bool = False

    def split(
        self,
        sets: Sequence[Any],
        keys: Sequence[np.ndarray] | None = None,
        test_keys: Callable[[], np.ndarray] | None = None,
    ) -> tuple[Any, Any, list]:
        """The training set, the validation set or None, and what they add to a fingerprint.

        `sets` are the training data and any validation data that was given. `keys` has, for each,
        a 64-bit hash of each sample's content. Without them a sample is known by its index.
        """
        whole, count = sets[0], len(sets[0])
        fold_range(count, self.folds, self.fold, has_val=len(sets) == 2)
        kept = np.ones(count, bool)
        if keys is not None and not self.keep_overlap:
            given = {"validation": keys[1]} if len(keys) == 2 else {}
            kept = _outside(keys[0], given | _readable(test_keys))
        if len(sets) == 2:
            held, share = np.zeros(count, bool), (0.0, 0.0)
        else:
            held, share = self._held(kept, keys[0] if keys else None), self._share()
        origin.note_cut(self.split_method, count, share, by_index=keys is None)

        trained = kept & ~held
        if not trained.any():
            raise UserError(
                f"data.val_fraction={self.val_fraction} leaves none of the {count} samples for "
                f"training{', since they are all the same' * (count > 1 and keys is not None)}. "
                "Lower it, or add data."
            )
        parts: list = fold_key(self.folds, self.fold)
        if not kept.all() or (held.any() and self.split_method == "stable"):
            parts.append(hashlib.sha256(trained.tobytes() + held.tobytes()).hexdigest())
        if len(sets) == 2:
            return whole if trained.all() else _subset(whole, trained), sets[1], parts
        return _subset(whole, trained), _subset(whole, held) or None, parts

    def _share(self) -> tuple[float, float]:
        """The stretch of [0, 1) that is held out."""
        if self.folds:
            return self.fold / self.folds, (self.fold + 1) / self.folds
        return 0.0, self.val_fraction

    def _held(self, kept: np.ndarray, keys: np.ndarray | None) -> np.ndarray:
        count, held = len(kept), np.zeros(len(kept), bool)
        ranks = fold_range(count, self.folds, self.fold) or range(
            held_out(count, self.val_fraction)
        )
        if self.split_method == "shuffled":
            # NumPy never changes the stream of a RandomState.
            held[np.random.RandomState(0).permutation(count)[ranks.start : ranks.stop]] = True
        elif ranks:
            points = _points_by_index(count) if keys is None else _points_by_key(keys)
            held[kept] = self._within_share(points[kept])
        return held & kept

    def _within_share(self, points: np.ndarray) -> np.ndarray:
        """Each sample has a point in [0, 1) that no other sample affects, and that is its side.

        Only where a side or a fold would be empty do the points' ranks decide.
        """
        distinct, ranks = np.unique(points, return_inverse=True)
        if not self.folds:
            below = int(distinct.searchsorted(self.val_fraction))
            return ranks < max(1, min(below, len(distinct) - 1))
        folds = (points * self.folds).astype(np.int64)
        if len(np.unique(folds)) == self.folds:
            return folds == self.fold
        held = fold_range(len(distinct), self.folds, self.fold) or range(0)
        return (held.start <= ranks) & (ranks < held.stop)


def _points_by_key(keys: np.ndarray) -> np.ndarray:
    return (keys.view(np.uint64) >> np.uint64(11)) / 2**53


def _points_by_index(count: int) -> np.ndarray:
    """Random, but any ten in a row from a multiple of ten have one in each tenth of [0, 1)."""
    draws = np.random.RandomState(0).random_sample((count // 10 + 1, 2, 10))
    return ((draws[:, 0].argsort() + draws[:, 1]) / 10).ravel()[:count]


def _readable(test_keys: Callable[[], np.ndarray] | None) -> dict[str, np.ndarray]:
    try:
        return {"test": test_keys()} if test_keys else {}
    except UserError as error:  # nothing can be scored on it either
        log.warning(f"The test data cannot be read, and is not compared with the rest. {error}")
        return {}


def _outside(keys: np.ndarray, given: dict[str, np.ndarray]) -> np.ndarray:
    """Which training samples are in none of the `given` splits."""
    kept = np.ones(len(keys), bool)
    for role, others in given.items():
        shared = kept & np.isin(keys.view(np.uint64), others.view(np.uint64))
        kept &= ~shared
        if not kept.any():
            raise UserError(
                f"Every training sample is also in the {role} data, so none is left to train on. "
                f"Give other {role} data, or set data.keep_overlap=true."
            )
        if shared.any():
            log.info(
                f"Left out {shared.sum():,} of {len(keys):,} training samples, which are also in "
                f"the {role} data. data.keep_overlap=true keeps them."
            )
    return kept


def _subset(dataset: Any, chosen: np.ndarray) -> Any:
    part: Any = Subset(dataset, chosen.nonzero()[0].tolist())
    lengths: Any = getattr(dataset, "lengths", None)
    if hasattr(lengths, "__len__") and len(lengths) == len(chosen):
        part.lengths = np.asarray(lengths)[chosen]
    return part


def held_out(count: int, val_fraction: float) -> int:
    """How many of `count` items are for validation."""
    if not 0 <= val_fraction < 1:
        raise UserError(f"data.val_fraction must be at least 0 and below 1, not {val_fraction}.")
    return max(1, round(count * val_fraction)) if val_fraction else 0


def fold_range(count: int, folds: int | None, fold: int, has_val: bool = False) -> range | None:
    """Which of `count` items cross-validation holds out, if it is on."""
    if folds is None:
        if fold:
            raise UserError(f"data.fold={fold} needs data.folds, the number of parts.")
        return None
    if has_val:
        raise UserError(
            "data.folds cuts the validation set out of the training data, but this data has one "
            "of its own. Give only the training data, or remove data.folds."
        )
    if not (type(folds) is type(fold) is int and 2 <= folds <= count and 0 <= fold < folds):
        raise UserError(
            f"data.folds must be from 2 to {count}, the size of the data, and data.fold from 0 to "
            f"one less than data.folds; not {folds} and {fold}."
        )
    return range(fold * count // folds, (fold + 1) * count // folds)


def fold_key(folds: int | None, fold: int) -> list[int]:
    """What cross-validation adds to a fingerprint."""
    return [] if folds is None else [folds, fold]


class Deferred:
    """A data set that `load` makes when it is first indexed or measured."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self.load = load

    @cached_property
    def dataset(self) -> Any:
        return self.load()

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]


def loaded(dataset: Any) -> Any:
    return dataset.dataset if isinstance(dataset, Deferred) else dataset
