"""nanoGPT's prepared data: train.bin and val.bin of token ids, and perhaps a meta.pkl."""

import os
import pickle
from pathlib import Path
from typing import NoReturn

import numpy as np

from isotrain.data.cache import DiskArray, cached, digest
from isotrain.data.readers.files import BLOCK, Paths, entries, find_files, log, reading
from isotrain.data.readers.split_names import with_role
from isotrain.data.tokenizers import Characters, Tokenizer, make_tokenizer
from isotrain.errors import UserError

GPT2_VOCAB_SIZE = 50304  # 50,257, rounded up as nanoGPT does
MOST_TOKENS = 2**20


class WatchedArray(DiskArray):
    """The user's own file, which a script may write again during a run."""

    def __init__(
        self, file: Path, dtype: str, content: str, stamp: tuple[int, int] | None = None
    ) -> None:
        super().__init__(file, dtype)
        self.content, self.stamp = content, stamp or self._stamp()

    def __reduce__(self) -> tuple:
        return WatchedArray, (self.file, self.dtype.str, self.content, self.stamp)

    def _stamp(self) -> tuple[int, int]:
        stat = os.fstat(self._descriptor)
        return stat.st_size, stat.st_mtime_ns

    def _bytes(self, offset: int, count: int) -> bytes:
        stored = super()._bytes(offset, count)
        if (stamp := self._stamp()) == self.stamp:
            return stored
        if stamp[0] != self.stamp[0] or digest([self.file]) != self.content:
            raise UserError(f"{self.file} changed during the run. Put it back, then resume.")
        self.stamp = stamp  # only touched
        return self._bytes(offset, count)


def find_bins(path: Paths, val_path: Paths | None) -> list[Path]:
    """The training file and any validation file; nothing if `path` is another kind of data."""
    listed = [_named(e, "train") or e if e.is_dir() else e for e in entries(path)]
    if all(entry.suffix.lower() != ".bin" for entry in listed):
        return []
    val = val_path or beside(listed[0], "val")
    return [one_bin(listed), *([one_bin(val)] if val else [])]


def beside(train: Path, role: str) -> Path | None:
    """The val.bin or test.bin that belongs to a train.bin."""
    return _named(train.parent, role) if train == _named(train.parent, "train") else None


def _named(folder: Path, role: str) -> Path | None:
    names = sorted(f.name for f in folder.glob("[!.]*.[bB][iI][nN]") if f.is_file())
    found = [f"{role}.bin"] if f"{role}.bin" in names else with_role(names, role)
    # training_args.bin, say, is no split.
    return folder / found[0] if len(found) == 1 and found[0][:-4].isalpha() else None


def one_bin(path: Paths) -> Path:
    files = find_files(path, {".bin"})
    if len(files) != 1 or files[0].suffix.lower() != ".bin":
        raise UserError(f"Give one .bin file for each split, not {', '.join(map(str, files[:3]))}.")
    return files[0]


def open_bins(
    files: list[Path], name: str
) -> tuple[list[DiskArray], list[str], Tokenizer | None, int]:
    """The files in place, their hashes, their tokenizer if it is known, and the vocabulary size."""
    meta = files[0].with_name("meta.pkl")
    tokenizer: Tokenizer | None = None
    if name not in ("bytes", "characters"):
        tokenizer = make_tokenizer(name, [], list, None)
    elif meta.exists():
        tokenizer = Characters(_alphabet(meta))
    else:
        log.warning(
            f"There is no {meta}; assumed GPT-2's ids. To sample from this run, name their "
            "tokenizer: data.tokenizer=openai-community/gpt2."
        )
    vocab_size = tokenizer.vocab_size if tokenizer else GPT2_VOCAB_SIZE
    arrays = [open_bin(file, vocab_size) for file in files]
    content = [a.content if a.dtype.itemsize == 2 else a.content + a.dtype.str for a in arrays]
    return list(arrays), content, tokenizer, vocab_size


def open_bin(file: Path, vocab_size: int) -> WatchedArray:
    width, largest = _width_and_largest_id(file)
    if largest >= vocab_size:
        raise UserError(
            f"{file} holds the id {largest}, but the vocabulary has {vocab_size} tokens. "
            f"Set data.tokenizer to the one that wrote these {8 * width}-bit ids."
        )
    return WatchedArray(file, f"<u{width}", digest([file]))


def _width_and_largest_id(file: Path) -> tuple[int, int]:
    """The bytes of one id. The file does not say, but the upper half of a wide id is nearly 0."""
    if (size := file.stat().st_size) % 2:
        raise UserError(f"{file} has an odd number of bytes, so it is not a file of 16-bit ids.")

    def scan(_: Path) -> tuple[int, int]:
        largest = dict.fromkeys([width for width in (8, 4, 2) if size % width == 0], 0)
        with reading(file), file.open("rb") as stream:
            while block := stream.read(8 * BLOCK):
                for width in largest:
                    ids = np.frombuffer(block, f"<u{width}")
                    largest[width] = max(largest[width], int(ids.max()))
        # Two 16-bit ids of a tiny vocabulary also make a small 32-bit one, but no large 16-bit one.
        limit = MOST_TOKENS if largest[2] >= 2**15 else 2**16
        width = next((w for w, top in largest.items() if 0 < top < limit), 2)
        return width, largest[width]

    return cached("largest id", [file], scan)[1]


class _PlainData(pickle.Unpickler):
    """Loads numbers, strings and containers. Without imports, a pickle cannot run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _alphabet(meta: Path) -> str:
    try:
        with meta.open("rb") as stream:
            characters = _PlainData(stream).load()["itos"]
        alphabet = "".join(characters[index] for index in range(len(characters)))
        if len(alphabet) != len(characters):
            raise ValueError("its tokens are not single characters")
    except (pickle.UnpicklingError, OSError, EOFError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"{meta} is not a plain table of characters under 'itos' ({error}). Set data.tokenizer."
        ) from None
    return alphabet
