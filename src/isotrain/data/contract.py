"""The data contract: all that the loop asks of data. The model's is in training/contract.py.

`data._target_` returns one `Dataset`, of which `data.val_fraction` is held out; a `(train, val)`
pair or a `{"train": ..., "val": ..., "test": ...}` dict of them; a Hugging Face `DatasetDict`; or
a `Data`. It receives `seed` if it names it. An `IterableDataset` may stand for any `Dataset`.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch.utils.data import default_collate

from isotrain.data.origin import Origin
from isotrain.data.tokenizers import Tokenizer


class Dataset(Protocol):
    """A map-style data set. Only the first two methods are needed; do not inherit from this."""

    info: Mapping[str, Any]  # JSON values, for the constructors under `model` that name them
    tokenizer: Tokenizer  # saved with the run, for `isotrain sample` and `export`
    weights: Sequence[float]  # one for each sample, for trainer.sampling=weighted
    lengths: Sequence[float]  # one for each sample, for trainer.sort_by_length
    unlabelled: Collection[int]  # of a test set: samples that `isotrain eval` leaves out

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any:
        """One sample. The global generators of torch, NumPy and Python are seeded for it."""

    def describe(self, index: int) -> Mapping[str, Any]:
        """JSON values that `isotrain predict` writes beside a sample's index, such as its file."""

    def batches(self, epoch: int, seed: int) -> Iterable[Sequence[int]]:
        """That epoch's global batches, of any sizes, as lists of indices. The first epoch is 0."""

    def transform_batch(self, samples: list[Any]) -> Sequence[Any]:
        """A whole global batch of training samples, to as many others: for Mixup and CutMix."""

    def class_numbers(self) -> Sequence[int]:
        """Each sample's class, so that trainer.sampling=balanced need not load them all."""

    def collate(self, samples: list[Any]) -> Any:
        """One micro-batch, as the model's `forward` takes it. The default is torch's."""


@dataclass
class Data:
    """What the loop gets, whichever of those forms was returned."""

    train: Any  # a `Dataset`
    val: Any = None  # a `Dataset`, or a dict of them by name
    info: dict[str, Any] = field(default_factory=dict)  # offered to the model's constructor
    collate: Callable[[list], Any] = default_collate  # samples -> one micro-batch
    tokenizer: Tokenizer | None = None
    # A hash of all the content, which a resume compares. None: isotrain makes one.
    fingerprint: str | None = None
    # No part of the fingerprint. Its length or its truth value reads it, so compare it with None.
    test: Any = None
    transform_batch: Callable[[list], Sequence] | None = None  # by default the training set's
    origin: Origin = field(default_factory=Origin)  # filled in by isotrain
