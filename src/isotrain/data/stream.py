"""An `IterableDataset` as training data, with one order on every layout.

Every rank reads the whole stream, and keeps the samples of its own micro-batches.
"""

import copy
import itertools
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Sampler

from isotrain.config import Config
from isotrain.data.content import sample_bytes
from isotrain.errors import UserError
from isotrain.training.batches import MicroBatch, cut_evenly, deal, transformed
from isotrain.training.exact import one_thread
from isotrain.training.seeds import derive, generators_restored, reseed
from isotrain.zero.store import Share, State, StoreError

log = logging.getLogger(__name__)

HEAD = 64  # samples that stand for a stream in its fingerprint
MOST_HELD = 100_000  # samples of a stream for validation or testing, which are held in memory
MOST_HELD_BYTES = 2**30
_CHECKED = 16  # samples after a bookmark that must come again
# The steps of a Hugging Face stream whose state leaves nothing out. A shuffle buffer's does.
_WHOLE_STEPS = {"", "Arrow", "RebatchedArrow", "Formatted", "Mapped", "Filtered", "SelectColumns"}
_SAME_ORDER = (
    "A stream must give the same samples whenever it is read, and on every rank: isotrain deals "
    "them out. Draw only from the global generators or from a fixed seed."
)


def is_stream(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return isinstance(dataset, IterableDataset) or (isinstance(dataset, Iterable) and not indexed)


def _has_whole_state(source: Any) -> bool:
    """Whether its `state_dict` is known to bring back all that follows. No trial can show that."""
    if hasattr(source, "state_dict_is_whole"):
        return bool(source.state_dict_is_whole)
    step = getattr(source, "_ex_iterable", None)
    while type(step).__name__.removesuffix("Iterable").removesuffix("Examples") in _WHOLE_STEPS:
        if (step := getattr(step, "ex_iterable", None)) is None:
            return True
    return False


class Stream:
    """Indexing it gives its first samples, which stand for it in checks and in the planner."""

    def __init__(self, source: Any, seed: int, transform: Callable | None = None) -> None:
        if isinstance(source, Iterator) and not isinstance(source, IterableDataset):
            raise UserError(
                f"The data is a {type(source).__name__}, which can be read only once. Return an "
                "IterableDataset, whose __iter__ starts from the beginning."
            )
        if isinstance(source, DataLoader | Sampler):
            raise UserError(
                f"The data is a {type(source).__name__}. Return its data set, which isotrain "
                "loads. To keep a batch sampler, give the training set this method:\n"
                "    def batches(self, epoch, seed):  # torch's generator is seeded for the epoch\n"
                "        return list(MyBatchSampler(self))\n"
                "A collate_fn becomes its method collate(self, samples)."
            )
        from_hub = type(source).__module__.startswith("datasets.")
        if from_hub and not getattr(source, "_formatting", None):
            source = source.with_format("torch")  # or torch would collate lists across the samples
        self.source, self.seed, self.transform = source, seed, transform
        self.has_state = all(hasattr(source, name) for name in ("state_dict", "load_state_dict"))
        self.has_whole_state = self.has_state and _has_whole_state(source)
        self._first_state = copy.deepcopy(source.state_dict()) if self.has_state else None
        self.head: list[Any] = []
        self.checksums: list[int] = []
        for _ in range(2):  # the second reading is compared with the first
            self.read_head(HEAD)

    def __len__(self) -> int:
        return len(self.head)

    def __getitem__(self, index: int) -> Any:
        return self.head[index]

    def state(self) -> Any:
        return copy.deepcopy(self.source.state_dict()) if self.has_whole_state else None

    def read_head(self, count: int) -> "Stream":
        with generators_restored():
            head = list(itertools.islice(self.read(), count))
        if len(head) < min(count, len(self.checksums)):
            raise UserError(f"The stream ends sooner when it is read again. {_SAME_ORDER}")
        self.head, self.checksums = head, list(map(checksum, head[:HEAD]))
        return self

    def held(self, most: int | None, role: str) -> list[Any]:
        """All samples, or the first `most`."""
        if most:
            return self.read_head(most).head
        samples, size = [], 0
        with generators_restored():
            for sample in self.read():
                samples.append(sample)
                size += sum(map(len, sample_bytes(sample)))
                if len(samples) > MOST_HELD or size > MOST_HELD_BYTES:
                    advice = "Set trainer.eval_samples" if role == "validation" else "Take a part"
                    raise UserError(
                        f"The {role} stream is held in memory, and has over {MOST_HELD:,} samples "
                        f"or {MOST_HELD_BYTES / 2**30:g} GiB. {advice}, or return a Dataset."
                    )
        return samples

    def read(self, start: int = 0, state: Any = None) -> Iterator[Any]:
        """From the beginning, or from the `state` that it had after `start` samples."""
        if self.has_state:
            self.source.load_state_dict(copy.deepcopy(state if start else self._first_state))
        reseed("stream", self.seed)
        samples = iter(self.source)
        for position in itertools.count(start):
            reseed("stream", self.seed, position)
            if (sample := next(samples, ...)) is ...:
                return
            known = not start and position < len(self.checksums)
            if known and checksum(sample) != self.checksums[position]:
                raise UserError(f"Sample {position} of the stream has changed. {_SAME_ORDER}")
            yield sample


def checksum(sample: Any) -> int:
    return zlib.crc32(b"".join(sample_bytes(sample)))


class StreamBatches(Iterator[list[MicroBatch]]):
    """One rank's share of each update, from batch number `first` until the stream ends."""

    def __init__(
        self,
        stream: Stream,
        collate: Callable[[list], Any],
        config: Config,
        place: tuple[int, int],
        first: int,
        bookmark: Mapping[str, Any] | None = None,
    ) -> None:
        """`place` is the rank and the number of ranks."""
        self._stream, self._collate, self._config, self._place = stream, collate, config, place
        self._position, self._state, self._expected = 0, None, {}
        wanted = first * config.trainer.batch_size
        if bookmark and 0 < bookmark["position"] <= wanted:
            self._expected = dict(enumerate(bookmark["next"], bookmark["position"]))
            if bookmark["state"] is not None and stream.has_whole_state:
                self._position, self._state = bookmark["position"], bookmark["state"]
        self._samples = stream.read(self._position, self._state)
        if skipped := wanted - self._position:
            why = "" if stream.has_whole_state else "The stream has no state_dict_is_whole. "
            log.info(f"{why}Reading {skipped:,} samples to reach this run's place in the stream.")
            for _ in range(skipped):
                if not self._take(1):
                    break
        self._latest: dict[str, Any] = {}

    def _take(self, count: int) -> list[Any]:
        with one_thread(self._config):
            samples = list(itertools.islice(self._samples, count))
        for position in range(self._position, self._position + count):
            own = samples[position - self._position : position - self._position + 1]
            if position in self._expected and [self._expected[position]] != [*map(checksum, own)]:
                raise UserError(f"Sample {position:,} of the stream has changed. {_SAME_ORDER}")
        self._position += len(samples)
        self._state = None
        return samples

    def __next__(self) -> list[MicroBatch]:
        trainer, first = self._config.trainer, self._position
        # A stream that has not been read since its state was loaded may report an older one.
        state = self._stream.state() if self._state is None else self._state
        samples = self._take(trainer.batch_size)
        following = list(map(checksum, samples[:_CHECKED]))
        self._latest = {"position": first, "state": state, "next": following}
        if len(samples) < (trainer.batch_size if trainer.drop_last else 1):
            raise StopIteration

        key = self._stream.seed
        if self._stream.transform:
            with one_thread(self._config):
                samples = transformed(self._stream.transform, samples, derive(key, first))

        def load(places: range) -> MicroBatch:
            own, start = [samples[place] for place in places], first + places.start
            reseed("collate", key, start)
            seed, indices = derive("micro-batch", key, start), tuple(range(start, start + len(own)))
            return MicroBatch(self._collate(own), len(own), seed, indices, derive(key, first))

        return deal(cut_evenly(len(samples), trainer.micro_batch_size), *self._place, load)

    def bookmark(self) -> dict[str, Any]:
        """Where the latest batch began."""
        try:
            Share(State(nn.Module(), None, []), {"state_dict": self._latest["state"]}, 0, 1)
        except StoreError as error:
            log.warning(f"A resume will read the stream from its beginning. {error}")
            return self._latest | {"state": None}
        return self._latest
