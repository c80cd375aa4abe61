"""Records as token sequences on disk, each with one tag: what `pairs` and `labelled` share."""

import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from isotrain.data.base import fingerprint
from isotrain.data.cache import DiskArray, cached, write_array
from isotrain.data.readers.files import find_splits, log
from isotrain.data.readers.records import RECORD_SUFFIXES, Record, read_records
from isotrain.data.tokenizers import END, Tokenizer, make_tokenizer

Encoded = tuple[list[int], int | str, bool]  # the ids, the tag, and whether ids were cut off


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


def load_sequences(
    paths: tuple[str | Path, str | None],
    columns: Sequence[str],
    tokenizer_name: str,
    encode: Callable[[Tokenizer, Record], Encoded],
    settings: list,
    extra_characters: str = "",
) -> tuple[list[Sequences], Tokenizer]:
    """Encode each split once. `settings` lists whatever else decides what `encode` returns."""
    splits = find_splits(*paths, RECORD_SUFFIXES)
    every, key = list(itertools.chain(*splits)), [settings, columns]

    def records(files: list[Path]) -> Iterator[Record]:
        return (record for file in files for record in read_records(file, columns))

    def texts() -> Iterator[str]:
        yield END + extra_characters
        for record in records(every):
            yield from map(record.text, columns)

    tokenizer = make_tokenizer(tokenizer_name, every, texts, key)

    def store(files: list[Path]) -> Sequences:
        folder, (tags, content) = cached(
            [key, tokenizer.identity],
            files,
            lambda folder: _write(folder, records(files), encode, tokenizer),
        )
        tokens = DiskArray(folder / "tokens", tokenizer.dtype)
        return Sequences(tokens, DiskArray(folder / "index", "<i8"), tags, content)

    return list(map(store, splits)), tokenizer


def _write(
    folder: Path, records: Iterator[Record], encode: Callable, tokenizer: Tokenizer
) -> tuple[list, str]:
    index, cuts, first_cut = array("q", [0]), 0, ""
    numbers: dict[int | str, int] = {}

    def sequences() -> Iterator[list[int]]:
        nonlocal cuts, first_cut
        for record in records:
            ids, tag, cut = encode(tokenizer, record)
            index.extend([numbers.setdefault(tag, len(numbers)), index[-1] + len(ids)])
            if cut:
                cuts, first_cut = cuts + 1, first_cut or record.where
            yield ids

    tokens = write_array(folder / "tokens", sequences(), tokenizer.dtype)
    ends = write_array(folder / "index", [index], "<i8")
    if cuts:
        log.warning(f"Cut {cuts} of {len(index) // 2} records to data.seq_len, first {first_cut}.")
    return list(numbers), fingerprint(tokens, ends, list(numbers), tokenizer.identity)
