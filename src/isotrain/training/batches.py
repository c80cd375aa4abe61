"""One sample order for every layout.

The global batch of an update is a pure function of (seed, update, data set). It is cut into
micro-batches whose size never depends on the process count, and these are dealt to the ranks.
"""

import dataclasses
import math
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, Dataset, Subset

from isotrain.launch.processes import exit_with_parent, unshare_file_positions
from isotrain.launch.signals import STOP_SIGNALS
from isotrain.training.seeds import derive, reseed


class MicroBatch(NamedTuple):
    batch: Any
    samples: int  # 0 for a stand-in, which keeps an idle rank in step and counts for nothing
    seed: int  # randomness belongs to the micro-batch, not to the rank
    indices: tuple[int, ...] = ()  # of its samples in the data set, for messages
    batch_seed: int = 0  # the same for all micro-batches of an update
    prepared: bool = False  # by the model's `before_forward`

    def for_turn(self, *turn: int | str) -> "MicroBatch":
        """With fresh random numbers, for one turn of a phase."""
        if not turn:
            return self
        return self._replace(
            seed=derive(self.seed, *turn), batch_seed=derive(self.batch_seed, *turn)
        )

    def on(self, device: torch.device) -> Any:
        """The batch, on `device`."""
        if device.type == "cpu":
            return self.batch
        early = device.type == "cuda"  # elsewhere, a copy may outlive the memory that it reads
        if dataclasses.is_dataclass(self.batch) and not hasattr(self.batch, "to"):
            batch: Any = self.batch
            fields = {f.name: getattr(batch, f.name) for f in dataclasses.fields(batch) if f.init}
            return dataclasses.replace(batch, **send_to_device(fields, device, early))
        return send_to_device(self.batch, device, early)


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


class Batches(Dataset):
    """Item k is one rank's share of update k, counted from 0. With no seed: in order, once."""

    def __init__(
        self,
        samples: Any,
        collate: Callable[[list], Any],
        batch_size: int,
        micro_batch_size: int,
        seed: int | None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.samples, self.collate, self.seed = samples, collate, seed
        self.batch_size, self.micro_batch_size = batch_size, micro_batch_size
        self.rank, self.world_size = rank, world_size
        self.per_epoch = math.ceil(len(samples) / batch_size)

    def __getitem__(self, update: int) -> list[MicroBatch]:
        epoch, place = divmod(update, self.per_epoch)
        end = min((place + 1) * self.batch_size, len(self.samples))
        starts = range(place * self.batch_size, end, self.micro_batch_size)
        mine = [self._load(epoch, start, end) for start in starts[self.rank :: self.world_size]]
        if len(mine) * self.world_size < len(starts):
            mine.append(self._load(epoch, starts[0], end)._replace(samples=0))
        return mine

    def _load(self, epoch: int, start: int, end: int) -> MicroBatch:
        key, samples, indices = derive("order", str(self.seed), epoch), [], []
        for index in range(start, min(start + self.micro_batch_size, end)):
            if self.seed is not None:
                index = shuffled(index, len(self.samples), key)
            reseed("sample", key, index)  # for augmentation
            samples.append(self._sample(index))
            # A data set that we split is known to the user by its own indices.
            indices.append(self.samples.indices[index] if type(self.samples) is Subset else index)
        seed = derive("micro-batch", key, start)
        return MicroBatch(
            self.collate(samples), len(samples), seed, tuple(indices), derive(key, end)
        )

    def _sample(self, index: int) -> Any:
        try:
            return self.samples[index]
        except StopIteration as error:  # the loader would take it for the end of the data
            raise RuntimeError(f"The data set raised StopIteration for sample {index}.") from error

    def load(
        self, updates: Sequence[int], workers: int, device: torch.device
    ) -> Iterator[list[MicroBatch]]:
        return iter(
            DataLoader(
                self,
                batch_size=None,
                sampler=updates,
                collate_fn=_as_it_is,
                num_workers=workers,
                worker_init_fn=_start_loader,
                # A spawned rank would spawn its loaders too, importing torch at every evaluation.
                multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
                pin_memory=device.type == "cuda",
            )
        )


def _as_it_is(micro_batches: Any) -> Any:
    return micro_batches


def _start_loader(_: int) -> None:
    # A scheduler signals every process of a job, and the update under way still needs its data.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    exit_with_parent()
    unshare_file_positions()


class Lookahead:
    """Holds the next update's micro-batches, so that they can be loaded before they are due."""

    def __init__(self, batches: Iterator[list[MicroBatch]]) -> None:
        self._batches = batches
        self.load_next()

    def load_next(self) -> None:
        self.next = next(self._batches, [])
