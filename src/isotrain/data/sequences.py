"""Records as token sequences on disk, each with one tag: for `pairs`, `chat` and `labelled`."""

import itertools
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isotrain.data.base import fingerprint
from isotrain.data.cache import DiskArray, cached, write_array
from isotrain.data.contract import Data
from isotrain.data.parallel import in_workers, with_progress
from isotrain.data.readers.files import Paths, find_splits, log, split_files
from isotrain.data.readers.record import Columns, Record
from isotrain.data.readers.records import RECORD_SUFFIXES, read_file
from isotrain.data.splits import Deferred, fold_key, train_and_val
from isotrain.data.tokenizers import END, Tokenizer, make_tokenizer
from isotrain.errors import UserError

# The ids, the tag, and whether ids were cut off. A test record with no target has the tag None.
Encoded = tuple[list[int], int | str | None, bool]


@dataclass
class Sequences:
    tokens: DiskArray
    index: DiskArray  # 0, then each record's tag number and the end of its tokens
    tags: list  # the distinct tags, by number
    content: str

    def __len__(self) -> int:
        return len(self.index) // 2

    def __getitem__(self, item: int) -> tuple[torch.Tensor, Any]:
        first = 2 * range(len(self))[item]
        start, tag, stop = self.index.read(first, first + 3)
        return torch.from_numpy(self.tokens.read(start, stop)), self.tags[tag]

    def lengths(self) -> np.ndarray:
        return np.diff(self.index.read(0, len(self.index))[::2])


@dataclass
class SequenceReader:
    columns: Columns
    encode: Callable[..., Encoded]  # (tokenizer, record), and for the test split `testing=True`
    settings: list  # whatever else decides what `encode` returns
    encoding: str | None = None
    delimiter: str | None = None
    dtype: str | None = None  # if not the tokenizer's
    # Gives the tag in place of `encode`, which may run in several processes and so keeps no state.
    tag: Callable[..., str | None] | None = None

    def load(
        self,
        paths: tuple[Paths, Paths | None, Paths | None],
        tokenizer_name: str,
        texts: Callable[[Record], Iterable[str]],
    ) -> tuple[list[Sequences], Deferred | None, Tokenizer]:
        """Training and any validation data, the test split, and the tokenizer.

        Of several required columns the last is the target, which the test split may lack.
        """
        splits, test_files = split_files(*paths, RECORD_SUFFIXES)
        tokenizer = self.tokenizer(tokenizer_name, splits, texts)
        required, inputs = self.columns.required, max(1, len(self.columns.required) - 1)
        tester = replace(
            self,
            columns=Columns(required[:inputs], [*required[inputs:], *self.columns.optional]),
            encode=partial(self.encode, testing=True),
            tag=self.tag and partial(self.tag, testing=True),
            settings=[*self.settings, "test"],
        )
        test = Deferred(partial(tester.store, test_files, tokenizer)) if test_files else None
        return [self.store(files, tokenizer) for files in splits], test, tokenizer

    def tokenizer(
        self, name: str, splits: list[list[Path]], texts: Callable[[Record], Iterable[str]]
    ) -> Tokenizer:
        def all_texts() -> Iterator[str]:
            yield END
            for record in self.records(every):
                yield from texts(record)

        every = list(itertools.chain(*splits))
        return make_tokenizer(name, every, all_texts, self.key)

    def store(self, files: list[Path], tokenizer: Tokenizer) -> Sequences:
        dtype = self.dtype or tokenizer.dtype
        special = [tokenizer.prefix, tokenizer.suffix, tokenizer.pad_id, tokenizer.chat_template]
        folder, (tags, content) = cached(
            [self.key, tokenizer.identity, special],
            files,
            lambda folder: _write(folder, self.encoded(files, tokenizer), tokenizer, dtype),
        )
        tokens = DiskArray(folder / "tokens", dtype)
        return Sequences(tokens, DiskArray(folder / "index", "<i8"), tags, content)

    def records(self, files: list[Path]) -> Iterator[Record]:
        return with_progress(
            files, lambda file: read_file(file, self.columns, self.encoding, self.delimiter)
        )

    def encoded(self, files: list[Path], tokenizer: Tokenizer) -> Iterator[tuple[Record, Encoded]]:
        encode = partial(_encode_or_locate, self.encode, tokenizer)
        for record, (ids, tag, cut) in in_workers(encode, self.records(files), _characters):
            yield record, (ids, self.tag(record) if self.tag else tag, cut)

    @property
    def key(self) -> list:
        return [self.settings, astuple(self.columns), self.encoding, self.delimiter]


def load_sequences(
    paths: tuple[str | Path, str | None],
    columns: Sequence[str],
    tokenizer_name: str,
    encode: Callable[[Tokenizer, Record], Encoded],
    settings: list,
    extra_characters: str = "",
) -> tuple[list[Sequences], Tokenizer]:
    """`SequenceReader.load` for data with no test split."""
    reader = SequenceReader(Columns(columns), encode, settings)
    splits = find_splits(*paths, RECORD_SUFFIXES)
    tokenizer = reader.tokenizer(
        tokenizer_name, splits, lambda record: [extra_characters, *map(record.text, columns)]
    )
    return [reader.store(files, tokenizer) for files in splits], tokenizer


def sequence_data(
    splits: list[Sequences],
    test: Deferred | None,
    tokenizer: Tokenizer,
    collate: Callable,
    seq_len: int,
    val_fraction: float,
    folds: int | None,
    fold: int,
) -> Data:
    train, val = train_and_val(splits, val_fraction, folds, fold)
    contents = [part.content for part in splits]
    return Data(
        train,
        val,
        info={"vocab_size": tokenizer.vocab_size, "seq_len": seq_len, "pad_id": tokenizer.pad_id},
        collate=partial(collate, pad_id=tokenizer.pad_id),
        tokenizer=tokenizer,
        fingerprint=fingerprint(contents, len(train), *fold_key(folds, fold)),
        test=test,
    )


def _characters(record: Record) -> int:
    return sum(len(str(value)) for value in record.values())


def _encode_or_locate(encode: Callable, tokenizer: Tokenizer, record: Record) -> Encoded:
    try:
        return encode(tokenizer, record)
    except UserError as error:  # the tokenizer's do not say where
        place = "" if record.where in str(error) else f"{record.where}: "
        raise UserError(f"{place}{error}") from None


def _write(
    folder: Path, encoded: Iterator[tuple[Record, Encoded]], tokenizer: Tokenizer, dtype: str
) -> tuple[list, str]:
    index, cuts, first_cut = array("q", [0]), 0, ""
    numbers: dict[int | str | None, int] = {}

    def sequences() -> Iterator[list[int]]:
        nonlocal cuts, first_cut
        for record, (ids, tag, cut) in encoded:
            index.extend([numbers.setdefault(tag, len(numbers)), index[-1] + len(ids)])
            if cut:
                cuts, first_cut = cuts + 1, first_cut or record.where
            yield ids

    tokens = write_array(folder / "tokens", sequences(), dtype)
    ends = write_array(folder / "index", [index], "<i8")
    if cuts:
        log.warning(f"Cut {cuts} of {len(index) // 2} records to data.seq_len, first {first_cut}.")
    if None in numbers:
        count = index[1::2].count(numbers[None])
        log.warning(f"{count} of {len(index) // 2} test records have no target, and get no loss.")
    return list(numbers), fingerprint(tokens, ends, list(numbers), tokenizer.identity)


def spelled(number: int) -> str:
    """Digit by digit, for the built-in pairs and chats."""
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    return " ".join(names[int(digit)] for digit in str(number))
