"""One sample order for every layout.

The global batch of an update is a pure function of (seed, update, data set). It is cut into
micro-batches whose size never depends on the process count, and these are dealt to the ranks.
"""

import dataclasses
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, Dataset

from isotrain.launch.processes import exit_with_parent, unshare_file_positions
from isotrain.launch.signals import STOP_SIGNALS
from isotrain.training.order import Mixture, Weighted, batches_in, own_index, shuffled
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
        drop_last: bool = False,
    ) -> None:
        self.samples, self.collate, self.seed = samples, collate, seed
        self.batch_size, self.micro_batch_size = batch_size, micro_batch_size
        self.rank, self.world_size = rank, world_size
        self.per_epoch = batches_in(len(samples), batch_size, drop_last)
        self._endless = isinstance(samples, Mixture) and seed is not None

    def __getitem__(self, update: int) -> list[MicroBatch]:
        epoch, place = (0, update) if self._endless else divmod(update, self.per_epoch)
        end = (place + 1) * self.batch_size
        end = end if self._endless else min(end, len(self.samples))
        starts = range(place * self.batch_size, end, self.micro_batch_size)
        return deal(starts, self.rank, self.world_size, lambda start: self._load(epoch, start, end))

    def _load(self, epoch: int, start: int, end: int) -> MicroBatch:
        key, samples, indices = derive("order", str(self.seed), epoch), [], []
        for index in range(start, min(start + self.micro_batch_size, end)):
            if self.seed is not None and not self._endless:
                index = shuffled(index, len(self.samples), key)
            reseed("sample", key, index)  # for augmentation; a repeat of a sample gets another
            if self.seed is not None and isinstance(self.samples, Mixture | Weighted):
                index = self.samples.index_at(index, self.seed if self._endless else key)
            samples.append(self._sample(index))
            indices.append(own_index(self.samples, index))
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


def deal(
    starts: range, rank: int, size: int, load: Callable[[int], MicroBatch]
) -> list[MicroBatch]:
    """This rank's of the micro-batches that begin at `starts`, and a stand-in if it has fewer."""
    mine = [load(start) for start in starts[rank::size]]
    if len(mine) * size < len(starts):
        mine.append(load(starts[0])._replace(samples=0))
    return mine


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

    def bookmark(self) -> dict[str, Any] | None:
        """Where `next` begins in a stream. Any other data's place follows from the update."""
        return getattr(self._batches, "bookmark", lambda: None)()
