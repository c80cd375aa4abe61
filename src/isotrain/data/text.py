"""Language modelling on running text, cut into windows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from isotrain.data import nanogpt
from isotrain.data.base import IGNORE, fingerprint, held_out
from isotrain.data.cache import DiskArray, cached, example_file, write_array
from isotrain.data.contract import Data
from isotrain.data.readers.files import find_splits, log, open_text, suffix
from isotrain.data.readers.records import RECORD_SUFFIXES, read_records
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

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        first = self.start + range(len(self))[index] * self.stride
        ids = torch.from_numpy(self.tokens.read(first, min(first + self.seq_len + 1, self.stop)))
        tokens, targets = ids[:-1], ids[1:].clone()  # a collate function may mask either in place
        if missing := self.seq_len - len(tokens):
            tokens = torch.nn.functional.pad(tokens, (0, missing))
            targets = torch.nn.functional.pad(targets, (0, missing), value=IGNORE)
        return {"tokens": tokens, "targets": targets}


def text(
    path: str | None = None,
    val_path: str | None = None,
    seq_len: int = 64,
    tokenizer: str = "bytes",
    val_fraction: float = 0.1,
    column: str = "text",
    stride: int | None = None,
) -> Data:
    stride = seq_len if stride is None else stride
    if min(seq_len, stride) < 1:
        raise UserError(f"data.{'seq_len' if seq_len < 1 else 'stride'} must be at least 1.")
    source = example_file("stories.txt", stories()) if path is None else Path(path).expanduser()
    coder: Tokenizer | None
    if bins := nanogpt.find_bins(source, val_path):
        arrays, content, coder, vocab_size = nanogpt.open_bins(bins, tokenizer)
    else:
        arrays, content, coder = _tokenise(
            find_splits(source, val_path, SUFFIXES), column, tokenizer
        )
        vocab_size = coder.vocab_size

    count = stop = len(arrays[0])
    if count == 0:
        raise UserError(f"{source} is empty.")
    if len(arrays) == 1:
        stop -= held_out(count, val_fraction)
    train = Windows(arrays[0], 0, stop, seq_len, stride)
    if not train:
        raise UserError(
            f"{source} is too short: {stop} of its {count} tokens are for training, and one window "
            f"needs {seq_len + 1}. Use more text or a smaller data.seq_len."
        )
    # The last training token is the first input, so that each held-out token is a target once.
    start = stop - 1 if len(arrays) == 1 else 0
    val = Windows(arrays[-1], start, len(arrays[-1]), seq_len, seq_len, keep_tail=True)
    if len(arrays) == 2 and not val:
        raise UserError(f"{val_path or arrays[1].file} is empty or too short to validate on.")
    return Data(
        train,
        val or None,
        info={"vocab_size": vocab_size, "seq_len": seq_len},
        tokenizer=coder,
        fingerprint=fingerprint(content, coder and coder.identity, stop, seq_len, stride),
    )


def _tokenise(
    splits: list[list[Path]], column: str, name: str
) -> tuple[list[DiskArray], list[str], Tokenizer]:
    every, key = list(itertools.chain(*splits)), ["text", column, list(map(len, splits))]
    tokenizer = make_tokenizer(
        name, every, lambda: itertools.chain(*(_pieces(files, column) for files in splits)), key
    )

    def store(files: list[Path]) -> tuple[DiskArray, str]:
        def build(folder: Path) -> str:
            if (size := sum(file.stat().st_size for file in files)) > 10**7:
                log.info(f"Tokenising {size / 1e6:,.0f} MB into {folder}. This is done once.")
            ids = tokenizer.encode_stream(_pieces(files, column))
            return write_array(folder / "tokens", ids, tokenizer.dtype)

        folder, content = cached(["text", column, tokenizer.identity], files, build)
        return DiskArray(folder / "tokens", tokenizer.dtype), content

    arrays, contents = zip(*map(store, splits), strict=True)
    return list(arrays), list(contents), tokenizer


def _pieces(files: list[Path], column: str) -> Iterator[str]:
    """All the text, with END between documents: plain files, or the records of other files."""
    started = False
    for file in files:
        for document in _documents(file, column):
            for index, piece in enumerate(document):
                if started and index == 0:
                    yield END
                started = True
                yield piece


def _documents(file: Path, column: str) -> Iterator[Iterator[str]]:
    if suffix(file) not in RECORD_SUFFIXES:
        yield _plain_text(file)
        return
    for record in read_records(file, [column]):
        value = record.text(column)
        yield iter([value[start : start + PIECE] for start in range(0, len(value), PIECE)])


def _plain_text(file: Path) -> Iterator[str]:
    with open_text(file) as stream:
        yield from iter(lambda: stream.read(PIECE), "")
