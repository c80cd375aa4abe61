"""Holding out a part of the data, and a test split that waits until it is asked for."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import Subset

from isotrain.errors import UserError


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


def train_and_val(
    splits: Sequence[Any], val_fraction: float, folds: int | None = None, fold: int = 0
) -> tuple[Any, Any]:
    """Two data sets as they are, or one cut in two: at random, as files are often sorted by label.

    The run's seed plays no part, so that runs with different seeds can be compared.
    """
    count = len(splits[0])
    held = fold_range(count, folds, fold, has_val=len(splits) == 2)
    if len(splits) == 2:
        return splits[0], splits[1]
    held = held or range(held_out(count, val_fraction))
    if len(held) >= count:
        raise UserError(
            f"data.val_fraction={val_fraction} leaves none of the {count} samples for training. "
            "Lower it, or add data."
        )
    order = np.random.RandomState(0).permutation(count)  # NumPy never changes this stream
    cut = slice(held.start, held.stop)
    train, val = (
        Subset(splits[0], np.sort(part).tolist()) for part in (np.delete(order, cut), order[cut])
    )
    return train, val or None


def fold_key(folds: int | None, fold: int) -> list[int]:
    """What cross-validation adds to a fingerprint."""
    return [] if folds is None else [folds, fold]
