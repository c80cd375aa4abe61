"""How often training draws each sample: by the data set's `weights`, or by its classes."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import Subset

from isotrain.data.base import fingerprint
from isotrain.data.content import fixed_randomness
from isotrain.data.contract import Data
from isotrain.data.stream import Stream
from isotrain.errors import UserError
from isotrain.training.order import Mixture, OwnBatches, Weighted


def weighted(data: Data, sampling: str) -> Data:
    """`sampling` is trainer.sampling. A stored run may have `weighted_if_any`."""
    if sampling == "balanced" and isinstance(data.train, Mixture | Stream | OwnBatches):
        raise UserError(
            "trainer.sampling=balanced cannot reorder a mixture, a stream or `batches`."
        )
    if sampling == "uniform":
        return data
    if sampling == "balanced":
        _, classes, sizes = np.unique(_labels(data), return_inverse=True, return_counts=True)
        weights = 1 / sizes[classes]
    elif (weights := own_weights(data.train)) is None:
        if sampling != "weighted":
            return data
        raise UserError(
            "trainer.sampling=weighted needs the training set's `weights`, with one number for "
            "each of its samples."
        )
    elif sampling == "auto":
        raise UserError(
            "The training set has `weights`. Set trainer.sampling=weighted to draw samples by "
            "them, or trainer.sampling=uniform if they serve another purpose, such as the loss."
        )
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise UserError("The training set's `weights` must be finite, 0 or more, and not all 0.")
    digest = fingerprint(data.fingerprint, hashlib.sha256(weights.tobytes()).hexdigest())
    return replace(data, train=Weighted(data.train, weights), fingerprint=digest)


def own_weights(dataset: Any) -> Any:
    """An array with one number for each sample, or None."""
    found: Any = getattr(dataset, "weights", None)
    if found is None and isinstance(dataset, Subset):
        whole = own_weights(dataset.dataset)
        return None if whole is None else whole[dataset.indices]
    if not hasattr(found, "__len__") or isinstance(found, str | Mapping):
        return None
    return np.asarray(found, np.float64) if np.shape(found) == (len(dataset),) else None


def _labels(data: Data) -> Any:
    is_part = isinstance(data.train, Subset)
    whole = data.train.dataset if is_part else data.train
    chosen = data.train.indices if is_part else slice(None)
    if callable(getattr(whole, "class_numbers", None)):
        return np.asarray(whole.class_numbers())[chosen]
    if type(whole).__module__ == "torchvision.datasets.folder" and not whole.target_transform:
        return np.array([label for _, label in whole.samples])[chosen]
    labels = []
    with fixed_randomness():
        for index in range(len(data.train)):
            batch = data.collate([data.train[index]])
            named = batch.get("targets") if isinstance(batch, Mapping) else None
            label = np.asarray(batch[-1] if isinstance(batch, list | tuple) else named)
            if label.size != 1 or label.dtype.kind not in "biu":
                raise UserError(
                    "trainer.sampling=balanced needs one class number for each sample, under "
                    "`targets` or last in a tuple. Or give the data set `weights` of its own."
                )
            labels.append(label.item())
    return labels
