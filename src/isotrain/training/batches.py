"""One sample order for every layout.

The global batch of an update is a pure function of (seed, update, data set). It is cut into
micro-batches whose sizes never depend on the process count, and these are dealt to the ranks.
"""

import dataclasses
import functools
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, Dataset

from isotrain.errors import UserError
from isotrain.launch import watchdog
from isotrain.launch.processes import exit_with_parent, unshare_file_positions
from isotrain.launch.signals import STOP_SIGNALS
from isotrain.training.order import (
    Mixture,
    OwnBatches,
    Weighted,
    batches_in,
    cut_by_length,
    length_finder,
    own_index,
    shuffled,
)
from isotrain.training.seeds import derive, reseed


class MicroBatch(NamedTuple):
    batch: Any
    samples: int  # 0 for a stand-in, which keeps an idle rank in step and counts for nothing
    seed: int  # randomness belongs to the micro-batch, not to the rank
    indices: tuple[int, ...] = ()  # of its samples in the data set, for messages
    batch_seed: int = 0  # the same for all micro-batches of an update
    prepared: bool = False  # by the model's `before_forward`
    places: tuple[int, ...] = ()  # of its samples in the global batch, if that was sorted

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
        moved = send_to_device(self.batch, device, early)
        for key, value in self.batch.items() if isinstance(moved, dict) else ():
            if isinstance(value, torch.Tensor) and value.is_cpu:
                moved[key].on_host = value  # so that a loss can read its targets without a wait
        return moved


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
        sort_by_length: bool = False,
        transform: Callable[[list], Sequence] | None = None,
    ) -> None:
        self.samples, self.collate, self.seed = samples, collate, seed
        self.batch_size, self.micro_batch_size = batch_size, micro_batch_size
        self.rank, self.world_size = rank, world_size
        self.per_epoch = batches_in(len(samples), batch_size, drop_last)
        self._sorts, self._transform = sort_by_length, transform

    @functools.cached_property
    def _length_of(self) -> Callable[[int], float] | None:
        return length_finder(self.samples) if self._sorts else None

    def __getitem__(self, update: int) -> list[MicroBatch]:
        key, first, slots, indices = self._draw(update)
        batch_seed = derive(key, first + len(slots))

        def sample(place: int) -> Any:
            reseed("sample", key, slots[place])  # for augmentation; a repeat gets another
            return self._sample(indices[place])

        if self._transform:
            whole = list(map(sample, range(len(slots))))
            whole = transformed(self._transform, whole, batch_seed)

        def load(places: Sequence[int]) -> MicroBatch:
            samples = [whole[p] if self._transform else sample(p) for p in places]
            seed = derive("micro-batch", key, first + places[0])
            if self._transform:
                reseed("collate", seed)
            own = tuple(own_index(self.samples, indices[place]) for place in places)
            micro = MicroBatch(self.collate(samples), len(samples), seed, own, batch_seed)
            return micro._replace(places=tuple(places)) if sorts else micro

        lengths = list(map(self._length_of, indices)) if self._length_of else []
        if sorts := len(set(lengths)) > 1:
            cut: Sequence = cut_by_length(lengths, self.micro_batch_size)
        else:
            cut = cut_evenly(len(indices), self.micro_batch_size)
        return deal(cut, self.rank, self.world_size, load)

    def _draw(self, update: int) -> tuple[int, int, Sequence[int], Sequence[int]]:
        """A key, the batch's first position under it, and each sample's slot and index."""
        data, seed, size = self.samples, self.seed, self.batch_size
        if isinstance(data, OwnBatches) and seed is not None:
            epoch, place = data.locate(update)
            indices = data.of_epoch(epoch)[place]
            return derive("order", str(seed), epoch, place), 0, range(len(indices)), indices
        if isinstance(data, Mixture) and seed is not None:
            slots: Sequence[int] = range(update * size, (update + 1) * size)
            indices = [data.index_at(slot, seed) for slot in slots]
            return derive("order", str(seed), 0), slots[0], slots, indices
        epoch, place = divmod(update, self.per_epoch)
        key, first = derive("order", str(seed), epoch), place * size
        slots = range(first, min(first + size, len(data)))
        if seed is not None:
            slots = [shuffled(position, len(data), key) for position in slots]
        if isinstance(data, Weighted) and seed is not None:
            return key, first, slots, [data.index_at(slot, key) for slot in slots]
        return key, first, slots, slots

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


def transformed(transform: Callable[[list], Sequence], samples: list, seed: int) -> list:
    """A whole global batch through the data's `transform_batch`, alike on every rank."""
    reseed("transform_batch", seed)
    if len(result := list(transform(samples))) != len(samples):
        raise UserError(
            f"transform_batch got {len(samples)} samples and returned {len(result)} items. Return "
            "a list of as many samples, such as list(zip(inputs, targets))."
        )
    return result


def cut_evenly(count: int, size: int) -> list[range]:
    return [range(count)[start : start + size] for start in range(0, count, size)]


def deal(
    cut: Sequence, rank: int, size: int, load: Callable[[Any], MicroBatch]
) -> list[MicroBatch]:
    """This rank's of the micro-batches in `cut`, and a stand-in if it has fewer."""
    mine = [load(places) for places in cut[rank::size]]
    if len(mine) * size < len(cut):
        mine.append(load(cut[0])._replace(samples=0))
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

    @watchdog.watched()
    def load_next(self) -> None:
        self.next = next(self._batches, [])

    def bookmark(self) -> dict[str, Any] | None:
        """Where `next` begins in a stream. Any other data's place follows from the update."""
        return getattr(self._batches, "bookmark", lambda: None)()
