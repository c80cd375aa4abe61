"""Which sample stands at a position of the training order."""

import bisect
import heapq
import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from isotrain.errors import UserError
from isotrain.training.seeds import derive, generators_restored, reseed


def shuffled(position: int, length: int, key: int) -> int:
    """Entry `position` of a permutation of `range(length)`, with no table to hold or to replay.

    A Feistel network permutes the numbers of 2 * `half` bits; it is applied until one is in range.
    """
    half = max(1, math.ceil((length - 1).bit_length() / 2))
    while True:
        left, right = divmod(position, 1 << half)
        for turn in range(6):
            mixed = (key ^ (right * 8 + turn)) * 0x9E3779B97F4A7C15 % 2**64
            mixed = (mixed ^ (mixed >> 29)) * 0xBF58476D1CE4E5B9 % 2**64
            left, right = right, left ^ (mixed >> (64 - half))
        position = (left << half) | right
        if position < length:
            return position


class Weighted:
    """An epoch is as long as ever, and has each sample as often as its weight says, within one."""

    def __init__(self, dataset: Any, weights: np.ndarray) -> None:
        self.dataset, self._ends = dataset, np.cumsum(weights / weights.sum())
        self._last = int(weights.nonzero()[0][-1])

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def index_at(self, slot: int, key: int) -> int:
        """Evenly spaced points on the weights, shifted by the epoch's `key`."""
        point = (slot + key / 2**63) / len(self)
        return min(int(self._ends.searchsorted(point, side="right")), self._last)


class OwnBatches:
    """A training set that gives each epoch's global batches itself. Epochs may differ in length."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self.dataset, self._seed = dataset, seed
        self._latest: tuple[int, list[list[int]]] = -1, []
        self._starts, self._largest = [0], [0]  # before each epoch: the batches, and their largest

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def of_epoch(self, epoch: int) -> list[list[int]]:
        if self._latest[0] != epoch:
            self._latest = epoch, self.ask(epoch, self._seed)
        return self._latest[1]

    def ask(self, epoch: int, seed: int) -> list[list[int]]:
        with generators_restored():
            reseed("batches", seed, epoch)
            given = list(self.dataset.batches(epoch, seed))
        try:
            batches, size = [list(map(operator.index, batch)) for batch in given], len(self)
            if batches and all(b and min(b) >= 0 and max(b) < size for b in batches):
                return batches
        except TypeError:
            pass
        raise UserError(
            f"batches({epoch}, {seed}) must return lists of indices from 0 to {len(self) - 1}, "
            f"none of them empty, not {given[:3]!r:.100}."
        )

    def start_of(self, epoch: int) -> int:
        """The number of its first batch."""
        while len(self._starts) <= epoch:
            batches = self.of_epoch(len(self._starts) - 1)
            self._starts.append(self._starts[-1] + len(batches))
            self._largest.append(max(self._largest[-1], *map(len, batches)))
        return self._starts[epoch]

    def locate(self, number: int) -> tuple[int, int]:
        """A batch's epoch, and its place in that."""
        while self._starts[-1] <= number:
            self.start_of(len(self._starts))
        epoch = bisect.bisect_right(self._starts, number) - 1
        return epoch, number - self._starts[epoch]

    def largest(self, count: int) -> int:
        """The most samples in a batch, in the epochs of the first `count`."""
        return self._largest[self.locate(count - 1)[0] + 1]


class Mixture(ConcatDataset):
    """Sources take turns by their weights, without end. Each goes through epochs of its own."""

    def __init__(self, sources: Mapping[str, Any], weights: Mapping[str, float]) -> None:
        super().__init__(sources.values())
        self.weights_by_name, self.sizes = dict(weights), {n: len(s) for n, s in sources.items()}
        self.ahead: Mapping[str, int] = {}  # trainer.skip_samples
        self._starts = dict(zip(sources, [0, *self.cumulative_sizes], strict=False))
        self._shares = whole_shares(weights)

    def index_at(self, position: int, seed: int) -> int:
        counts, name = _turns(self._shares, position)
        epoch, place = divmod(counts[name] + self.ahead.get(name, 0), self.sizes[name])
        key = derive("order", str(seed), name, epoch)
        return self._starts[name] + shuffled(place, self.sizes[name], key)


def whole_shares(weights: Mapping[str, float]) -> dict[str, int]:
    """Whole numbers in the ratios of the weights as they are written, so that nothing rounds."""
    exact = {name: Fraction(str(weights[name])) for name in sorted(weights)}
    scale = math.lcm(*(weight.denominator for weight in exact.values()))
    return {name: int(weight * scale) for name, weight in exact.items()}


def turns_taken(shares: Mapping[str, int], positions: int) -> dict[str, int]:
    """How many of the first `positions` each source has."""
    return _turns(shares, positions)[0]


def _turns(shares: Mapping[str, int], positions: int) -> tuple[dict[str, int], str]:
    """Those counts, and whose turn is next.

    Turn k of a source falls at (k + 1/2) / share, as seats do under Sainte-Lague's rule.
    Counting up to a time just before the end leaves only a few turns to hand out one by one.
    """
    total, early = sum(shares.values()), max(0, 2 * positions - len(shares))
    counts = {name: (early * share + total) // (2 * total) for name, share in shares.items()}
    scale = max(shares.values()) ** 2  # two times that differ stay apart as whole numbers

    def due(rank: int, name: str) -> tuple[int, int, str]:
        return (2 * counts[name] + 1) * scale // shares[name], rank, name

    queue = sorted(due(rank, name) for rank, name in enumerate(shares) if shares[name])
    for _ in range(positions - sum(counts.values())):
        _, rank, name = queue[0]
        counts[name] += 1
        heapq.heapreplace(queue, due(rank, name))
    return counts, queue[0][2]


def length_finder(dataset: Any) -> Callable[[int], float] | None:
    """From an index to that sample's length, if the data set has `lengths`."""
    if isinstance(dataset, Weighted | OwnBatches):
        return length_finder(dataset.dataset)
    if isinstance(dataset, Mixture):
        finders: list[Any] = list(map(length_finder, dataset.datasets))
        starts = [0, *dataset.cumulative_sizes]

        def in_source(index: int) -> float:
            source = bisect.bisect_right(starts, index) - 1
            return finders[source](index - starts[source])

        return in_source if all(finders) else None
    found: Any = getattr(dataset, "lengths", None)
    if not hasattr(found, "__len__") or (lengths := np.asarray(found)).shape != (len(dataset),):
        return None
    return lengths.item


def cut_by_length(lengths: list[float], most: int) -> list[list[int]]:
    """The places of each micro-batch's samples, at `most` so many, the costliest first.

    The cut minimises the padded lengths, plus a cost for each pass that keeps passes few: a
    fortieth of the batch, or a tenth of a full micro-batch if that is less.
    """
    order = np.argsort(np.negative(lengths, dtype=np.float64), kind="stable")
    longest, count = np.asarray(lengths, np.float64)[order], len(lengths)
    overhead = math.fsum(lengths) / count * min(count / 40, most / 10)
    costs, starts = np.zeros(count + 1), [0] * (count + 1)  # of the best cut of the first so many
    for end in range(1, count + 1):
        tried = np.arange(max(0, end - most), end)
        totals = costs[tried] + longest[tried] * (end - tried) + overhead
        costs[end], starts[end] = totals.min(), int(tried[totals.argmin()])
    parts, end = [], count
    while end:
        parts.append(order[starts[end] : end].tolist())
        end = starts[end]
    return sorted(parts, key=lambda part: -len(part) * lengths[part[0]])


def own_index(dataset: Any, index: int) -> int:
    """A data set that we split is known to the user by its own indices."""
    dataset = dataset.dataset if isinstance(dataset, Weighted) else dataset
    return dataset.indices[index] if type(dataset) is Subset else index


def batches_in(samples: int, batch_size: int, drop_last: bool) -> int:
    return samples // batch_size if drop_last else math.ceil(samples / batch_size)
