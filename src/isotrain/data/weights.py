"""How often training draws each sample: by the data set's `weights`, or by its classes."""

import hashlib
import logging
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
from isotrain.training.order import Mixture, Weighted

log = logging.getLogger(__name__)


def weighted(data: Data, sampling: str) -> Data:
    """`sampling` is trainer.sampling."""
    if sampling == "balanced" and isinstance(data.train, Mixture | Stream):
        raise UserError("trainer.sampling=balanced cannot reorder a mixture or a stream.")
    if sampling == "balanced":
        _, classes, sizes = np.unique(_labels(data), return_inverse=True, return_counts=True)
        weights = 1 / sizes[classes]
    elif sampling == "uniform" or (weights := own_weights(data.train)) is None:
        return data
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise UserError("The training set's `weights` must be finite, 0 or more, and not all 0.")
    digest = fingerprint(data.fingerprint, hashlib.sha256(weights.tobytes()).hexdigest())
    return replace(data, train=Weighted(data.train, weights), fingerprint=digest)


def own_weights(dataset: Any) -> Any:
    """An array, or None."""
    found = getattr(dataset, "weights", None)
    if found is None and isinstance(dataset, Subset):
        whole = own_weights(dataset.dataset)
        return None if whole is None else whole[dataset.indices]
    if not hasattr(found, "__len__") or isinstance(found, str | Mapping):
        return None
    if (weights := np.asarray(found, np.float64)).shape != (len(dataset),):
        log.warning(
            f"The data set's `weights` have the shape {list(weights.shape)}, not one number for "
            f"each of its {len(dataset):,} samples, so all samples are drawn equally often."
        )
        return None
    return weights


def _labels(data: Data) -> list[int]:
    if type(data.train).__name__ in (
        "Images",
        "ImageFolder",
    ):  # ours and torchvision's: no decoding
        return [label for _, label in data.train.samples]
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
