"""Language modelling on running text, cut into windows."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from isotrain.data import nanogpt
from isotrain.data.base import IGNORE, fingerprint
from isotrain.data.cache import DiskArray, cached, example_file, file_hashes, write_array
from isotrain.data.contract import Data
from isotrain.data.parallel import with_progress
from isotrain.data.readers.files import (
    PathKey,
    find_files,
    log,
    open_text,
    split_files,
    suffix,
    text_encoding,
)
from isotrain.data.readers.record import Columns
from isotrain.data.readers.records import ARROW, RECORD_SUFFIXES, read_file
from isotrain.data.splits import Deferred, fold_key, fold_range, held_out
from isotrain.data.stories import stories
from isotrain.data.tokenizers import END, Tokenizer, make_tokenizer
from isotrain.errors import UserError

SUFFIXES = RECORD_SUFFIXES | {".txt", ".text", ".md"}
PIECE = 2**15  # characters


@dataclass
class Windows:
    """Windows of `seq_len` tokens over tokens[start:stop], with the next token as each target."""

    tokens: DiskArray
    start: int
    stop: int
    seq_len: int
    stride: int
    keep_tail: bool = False  # pad a last, short window instead of dropping it

    def __len__(self) -> int:
        shortest = 2 if self.keep_tail else self.seq_len + 1
        return max(0, (self.stop - self.start - shortest) // self.stride + 1)

    @property
    def lengths(self) -> np.ndarray:
        return np.broadcast_to(self.seq_len, len(self))

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        first = self.start + range(len(self))[index] * self.stride
        ids = torch.from_numpy(self.tokens.read(first, min(first + self.seq_len + 1, self.stop)))
        tokens, targets = ids[:-1], ids[1:].clone()  # a collate function may mask either in place
        if missing := self.seq_len - len(tokens):
            tokens = torch.nn.functional.pad(tokens, (0, missing))
            targets = torch.nn.functional.pad(targets, (0, missing), value=IGNORE)
        return {"tokens": tokens, "targets": targets}


def text(
    path: PathKey = None,
    val_path: PathKey = None,
    seq_len: int = 64,
    tokenizer: str = "bytes",
    val_fraction: float = 0.1,
    column: str = "text",
    stride: int | None = None,
    test_path: PathKey = None,
    folds: int | None = None,
    fold: int = 0,
    encoding: str | None = None,
    delimiter: str | None = None,
    keep_overlap: bool = False,
    model_config: dict | None = None,
    trained_info: dict | None = None,
) -> Data:
    stride = seq_len if stride is None else stride
    if min(seq_len, stride) < 1:
        raise UserError(f"data.{'seq_len' if seq_len < 1 else 'stride'} must be at least 1.")
    reader = _Reader(column, encoding, delimiter)
    if trained_info:
        return _only_test(test_path or [], reader, tokenizer, model_config, trained_info)
    source = example_file("stories.txt", stories()) if path is None else path
    coder: Tokenizer | None
    read_test: Callable[[], DiskArray] | None
    if bins := nanogpt.find_bins(source, val_path):
        test = test_path or nanogpt.beside(bins[0], "test")
        splits, test_files = [[file] for file in bins], [nanogpt.one_bin(test)] if test else []
    else:
        splits, test_files = split_files(source, val_path, test_path, SUFFIXES)
    if not keep_overlap:
        splits[0] = _not_among(splits[0], list(itertools.chain(*splits[1:], test_files)))
    if bins:
        arrays, content, coder, vocab_size = nanogpt.open_bins(bins, tokenizer)
        read_test = partial(nanogpt.open_bin, test_files[0], vocab_size) if test_files else None
    else:
        coder = reader.tokenizer(tokenizer, splits, model_config)
        stored = [reader.store(files, coder) for files in splits]
        arrays, content = [array for array, _ in stored], [digest for _, digest in stored]
        vocab_size = coder.vocab_size
        read_test = partial(reader.tokens, test_files, coder) if test_files else None

    if (count := len(arrays[0])) == 0:
        raise UserError(f"{source} is empty.")
    held = fold_range(count, folds, fold, has_val=len(arrays) == 2) or range(
        count - (held_out(count, val_fraction) if len(arrays) == 1 else 0), count
    )
    before = Windows(arrays[0], 0, held.start, seq_len, stride)
    after = Windows(arrays[0], held.stop, count, seq_len, stride)
    if not (before or after):
        raise UserError(
            f"{source} is too short: {count - len(held)} of its {count} tokens are for training, "
            f"and one window needs {seq_len + 1}. Use more text or a smaller data.seq_len."
        )
    # The last training token is the first input, so that each held-out token is a target once.
    start, stop = (max(0, held.start - 1), held.stop) if len(arrays) == 1 else (0, len(arrays[1]))
    val = Windows(arrays[-1], start, stop, seq_len, seq_len, keep_tail=True)
    if len(arrays) == 2 and not val:
        name = val_path or f"The validation split of {source}"
        raise UserError(f"{name} is empty or too short to validate on.")
    parts = [content, coder and coder.identity, held.start, seq_len, stride]
    return Data(
        ConcatDataset([before, after]) if after else before,  # type: ignore[list-item]
        val or None,
        info={"vocab_size": vocab_size, "seq_len": seq_len},
        tokenizer=coder,
        fingerprint=fingerprint(*parts, *fold_key(folds, fold)),
        test=read_test and Deferred(partial(_test_windows, read_test, seq_len)),
    )


def _not_among(train: list[Path], held_out: list[Path]) -> list[Path]:
    """The training files without the copies of held-out ones. Running text has no smaller unit."""
    size = {file: file.stat().st_size for file in (*train, *held_out)}
    shared = {size[file] for file in train} & {size[file] for file in held_out} - {0}
    if not (suspects := [file for file in size if size[file] in shared]):
        return train
    found = cached("file hashes", suspects, lambda _: [h.hex() for h in file_hashes(suspects)])[1]
    hashes = dict(zip(suspects, found, strict=True))
    held = {hashes[file] for file in held_out if file in hashes}
    if not (kept := [file for file in train if hashes.get(file) not in held]):
        raise UserError(
            f"The validation or test data holds all the training text, such as {train[0]}. Give "
            "other data, or set data.keep_overlap=true."
        )
    if len(kept) < len(train):
        log.info(
            f"Left out {len(train) - len(kept):,} of {len(train):,} training files, which are also "
            "in the validation or test data. data.keep_overlap=true keeps them."
        )
    return kept


def _only_test(path: Any, reader: "_Reader", name: str, model: dict | None, info: dict) -> Data:
    coder = None
    read: Callable[[], DiskArray]
    if nanogpt.find_bins(path, None):
        read = partial(nanogpt.open_bin, nanogpt.one_bin(path), info["vocab_size"])
    else:
        coder = reader.tokenizer(name, [], model)
        read = partial(reader.tokens, find_files(path, SUFFIXES), coder)
    return Data((), info=info, tokenizer=coder, test=_test_windows(read, info["seq_len"]))


def _test_windows(read: Callable[[], DiskArray], seq_len: int) -> Windows:
    if len(tokens := read()) < 2:
        raise UserError("The test split is empty or too short to predict one token of it.")
    return Windows(tokens, 0, len(tokens), seq_len, seq_len, keep_tail=True)


class _Reader(NamedTuple):
    column: str
    encoding: str | None
    delimiter: str | None

    def tokenizer(self, name: str, splits: list[list[Path]], model: dict | None) -> Tokenizer:
        def texts() -> Iterator[str]:
            return itertools.chain(*map(self.pieces, splits))

        every, key = list(itertools.chain(*splits)), ["text", self, list(map(len, splits))]
        return make_tokenizer(name, every, texts, key, model)

    def store(self, files: list[Path], tokenizer: Tokenizer) -> tuple[DiskArray, str]:
        def build(folder: Path) -> str:
            if (size := sum(file.stat().st_size for file in files)) > 10**7:
                log.info(f"Tokenising {size / 1e6:,.0f} MB into {folder}. This is done once.")
            ids = tokenizer.encode_stream(self.pieces(files))
            return write_array(folder / "tokens", ids, tokenizer.dtype)

        folder, content = cached(["text", self, tokenizer.identity, tokenizer.prefix], files, build)
        return DiskArray(folder / "tokens", tokenizer.dtype), content

    def tokens(self, files: list[Path], tokenizer: Tokenizer) -> DiskArray:
        return self.store(files, tokenizer)[0]

    def pieces(self, files: list[Path]) -> Iterator[str]:
        """All the text, with END between documents: plain files, or the records of other files."""
        filled: set[Path] = set()

        def read(file: Path) -> Iterator[str]:
            for document in self.documents(file):
                for index, piece in enumerate(document):
                    if filled and index == 0:
                        yield END
                    filled.add(file)
                    yield piece

        yield from with_progress(files, read)
        if filled and (empty := [file for file in files if file not in filled]):
            log.warning(f"{len(empty)} file(s) hold no text, such as {empty[0]}.")

    def documents(self, file: Path) -> Iterator[Iterator[str]]:
        if suffix(file) not in {*RECORD_SUFFIXES, ARROW}:
            with open_text(file, text_encoding(file, self.encoding)) as stream:
                yield iter(lambda: stream.read(PIECE), "")
            return
        for record in read_file(file, Columns([self.column]), self.encoding, self.delimiter):
            value = record.text(self.column)
            yield iter([value[start : start + PIECE] for start in range(0, len(value), PIECE)])
