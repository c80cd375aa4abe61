"""Records as token sequences on disk: for `pairs`, `chat`, `preferences` and `labelled`."""

import itertools
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from isotrain.data.base import fingerprint
from isotrain.data.cache import DiskArray, cached, write_array
from isotrain.data.chat_formats import refuse_unused
from isotrain.data.contract import Data
from isotrain.data.identity import record_key, record_keys
from isotrain.data.parallel import in_workers, with_progress
from isotrain.data.readers.files import PathKey, find_files, log, split_files
from isotrain.data.readers.record import Columns, Record
from isotrain.data.readers.records import RECORD_SUFFIXES, read_file
from isotrain.data.splits import Deferred, Splitter
from isotrain.data.tokenizers import END, Tokenizer, make_tokenizer, model_context
from isotrain.errors import UserError

Overlong = Literal["refuse", "drop", "cut"]


class Sample(NamedTuple):
    ids: list[int]  # cut to the limit
    tag: int | str | None  # None in a test record with no target
    length: int  # the tokens that the model would read if nothing were cut


Placed = tuple[Sample, int, int]


@dataclass
class Sequences:
    tokens: DiskArray
    index: DiskArray  # 0, then each sample's tag number and the end of its tokens
    tags: list  # the distinct tags, by number
    content: str
    lengths: np.ndarray  # the tokens that the model reads
    keys: np.ndarray  # of each sample's record, for the split
    records: np.ndarray  # the number of each sample's record, from 0

    @property
    def describe(self) -> Callable[[int], dict[str, int]] | None:
        """For `predict`, where records were left out or gave several samples."""
        if np.array_equal(self.records, np.arange(len(self))):
            return None
        return lambda index: {"record": int(self.records[index])}

    def __len__(self) -> int:
        return len(self.index) // 2

    def __getitem__(self, item: int) -> tuple[torch.Tensor, Any]:
        first = 2 * range(len(self))[item]
        start, tag, stop = self.index.read(first, first + 3)
        return torch.from_numpy(self.tokens.read(start, stop)), self.tags[tag]


@dataclass
class SequenceReader:
    columns: Columns
    # (tokenizer, record, limit), and for the test split `testing=True`.
    encode: Callable[..., list[Sample]]
    settings: list  # whatever else decides what `encode` returns
    seq_len: int | None
    overlong: Overlong
    encoding: str | None
    delimiter: str | None
    model_config: dict | None
    unused: Sequence[str] = ()  # fields that must not be set
    for_chats: bool = False
    # Gives the tag in place of `encode`, which may run in several processes and so keeps no state.
    tag: Callable[..., str | None] | None = None

    def __post_init__(self) -> None:
        if self.seq_len is not None and self.seq_len < 4:
            raise UserError(f"data.seq_len must be at least 4, not {self.seq_len}.")
        if self.overlong not in ("refuse", "drop", "cut"):
            raise UserError(f"data.overlong must be refuse, drop or cut, not {self.overlong!r}.")
        self.limit = self.seq_len or model_context(self.model_config) or sys.maxsize

    def read(
        self,
        paths: tuple[Any, PathKey, PathKey],
        tokenizer_name: str,
        texts: Callable[[Record], Iterable[str]],
        collate: Callable,
        splitter: Splitter,
        trained_info: dict | None,
    ) -> Data:
        """With `trained_info`, only the test split. It leaves the others in `self.splits`."""

        def all_texts() -> Iterator[str]:
            yield END
            for record in self.records(self.files):
                yield from texts(record)

        by_split: list[list[Path]]
        if trained_info:
            by_split, test_files = [], find_files(paths[2] or [], RECORD_SUFFIXES)
        else:
            by_split, test_files = split_files(*paths, RECORD_SUFFIXES)
        self.files = list(itertools.chain(*by_split))
        coder = make_tokenizer(tokenizer_name, self.files, all_texts, self.key, self.model_config)
        coder.for_chats = self.for_chats
        self.splits = splits = [self.store(files, coder) for files in by_split]
        tester, collate = self.tester(), partial(collate, pad_id=coder.pad_id)
        test = Deferred(partial(tester.store, test_files, coder)) if test_files else None
        if trained_info:
            return Data((), None, trained_info, collate, coder, test=test)

        test_keys = partial(record_keys, test_files, tester.columns, self.encoding, self.delimiter)
        keys = [part.keys for part in splits]
        train, val, cut = splitter.split(splits, keys, test_keys if test_files else None)
        seq_len = self.seq_len or max(int(part.lengths.max()) for part in splits)
        info = {"vocab_size": coder.vocab_size, "seq_len": seq_len, "pad_id": coder.pad_id}
        content = fingerprint([part.content for part in splits], len(train), *cut)
        return Data(train, val, info, collate, coder, content, test)

    def tester(self) -> "SequenceReader":
        """Of several required columns the last is the target, which the test split may lack."""
        required, inputs = self.columns.required, max(1, len(self.columns.required) - 1)
        optional = [*required[inputs:], *self.columns.optional]
        return replace(
            self,
            columns=replace(self.columns, required=required[:inputs], optional=optional),
            encode=partial(self.encode, testing=True),
            tag=self.tag and partial(self.tag, testing=True),
            settings=[*self.settings, "test"],
        )

    def store(self, files: list[Path], tokenizer: Tokenizer) -> Sequences:
        dtype = "<i4" if self.for_chats else tokenizer.dtype  # these ids carry a sign
        special = [tokenizer.prefix, tokenizer.suffix, tokenizer.pad_id]
        template = self.for_chats and tokenizer.chat_source
        folder, (tags, content) = cached(
            [self.key, self.limit, self.overlong, tokenizer.identity, special, template],
            files,
            lambda folder: _write(folder, self.samples(files, tokenizer), tokenizer, dtype),
        )
        tokens, index = DiskArray(folder / "tokens", dtype), DiskArray(folder / "index", "<i8")
        facts = np.fromfile(folder / "facts", "<i8").reshape(-1, 3).T.copy()
        return Sequences(tokens, index, tags, content, *facts)

    def records(self, files: list[Path]) -> Iterator[Record]:
        columns = replace(self.columns, optional=[*self.columns.optional, *self.unused])
        read = partial(read_file, columns=columns, encoding=self.encoding, delimiter=self.delimiter)
        for record in with_progress(files, read):
            refuse_unused(record, self.unused)
            for name in self.unused:
                del record[name]
            yield record

    def samples(self, files: list[Path], tokenizer: Tokenizer) -> Iterator[Placed]:
        """Each with its record's key and number. Applies `overlong`."""
        encode = partial(_encode_or_locate, self.encode, tokenizer, self.limit)
        count = too_long = longest = 0
        first = ""
        for record, samples in in_workers(encode, self.records(files), _characters):
            length = max(sample.length for sample in samples)
            count, longest = count + 1, max(longest, length)
            if length > self.limit:
                too_long, first = too_long + 1, first or record.where
                if self.overlong != "cut":
                    continue
            for ids, tag, length in samples:
                tag = self.tag(record) if self.tag else tag
                yield Sample(ids, tag, min(length, self.limit)), record_key(record), count - 1
        if not too_long:
            return
        limit = f"data.seq_len={self.limit}"
        limit = limit if self.seq_len else f"the model's context of {self.limit:,} tokens"
        found = f"{too_long:,} of {count:,} records are longer than {limit}, first {first}."
        if self.overlong == "refuse" or (self.overlong == "drop" and too_long == count):
            fits = longest <= (model_context(self.model_config) or longest)
            raise UserError(
                f"{found} The longest has {longest} tokens. Set "
                f"{f'data.seq_len={longest}, or ' * fits}data.overlong=drop or data.overlong=cut."
            )
        log.warning(f"{found} They are {'cut' if self.overlong == 'cut' else 'left out'}.")

    @property
    def key(self) -> list:
        return [self.settings, astuple(self.columns), self.unused, self.encoding, self.delimiter]


def _characters(record: Record) -> int:
    return sum(len(str(value)) for value in record.values() if value is not None)


def _encode_or_locate(
    encode: Callable, tokenizer: Tokenizer, limit: int, record: Record
) -> list[Sample]:
    try:
        return encode(tokenizer, record, limit)
    except UserError as error:  # the tokenizer's do not say where
        place = "" if record.where in str(error) else f"{record.where}: "
        raise UserError(f"{place}{error}") from None


def _write(
    folder: Path, samples: Iterator[Placed], tokenizer: Tokenizer, dtype: str
) -> tuple[list, str]:
    index, facts = array("q", [0]), array("q")
    numbers: dict[int | str | None, int] = {}

    def sequences() -> Iterator[list[int]]:
        for (ids, tag, length), key, record in samples:
            index.extend([numbers.setdefault(tag, len(numbers)), index[-1] + len(ids)])
            facts.extend([length, key, record])
            yield ids

    tokens = write_array(folder / "tokens", sequences(), dtype)
    ends = write_array(folder / "index", [index], "<i8")
    write_array(folder / "facts", [facts], "<i8")
    if None in numbers:
        count = index[1::2].count(numbers[None])
        log.warning(f"{count} of {len(index) // 2} test records have no target, and get no loss.")
    return list(numbers), fingerprint(tokens, ends, list(numbers), tokenizer.identity)


def spelled(number: int) -> str:
    """Digit by digit, for the built-in pairs, chats and preferences."""
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    return " ".join(names[int(digit)] for digit in str(number))
