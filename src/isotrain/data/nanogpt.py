"""nanoGPT's prepared data: train.bin and val.bin of 16-bit ids, and perhaps a meta.pkl."""

import pickle
from pathlib import Path
from typing import NoReturn

from isotrain.data.cache import DiskArray, cached, digest
from isotrain.data.readers.files import BLOCK, find_files, log
from isotrain.data.tokenizers import Characters, Tokenizer, make_tokenizer
from isotrain.errors import UserError

GPT2_VOCAB_SIZE = 50304  # 50,257, rounded up as nanoGPT does


def find_bins(path: Path, val_path: str | None) -> list[Path]:
    """The training file and any validation file; nothing if `path` is another kind of data."""
    train = path / "train.bin" if (path / "train.bin").is_file() else path
    if train.suffix.lower() != ".bin":
        return []
    paths = [train]
    if val_path is not None:
        paths.append(Path(val_path))
    elif train.name == "train.bin" and train.with_name("val.bin").is_file():
        paths.append(train.with_name("val.bin"))
    files = [file for path in paths for file in find_files(path, {".bin"})]
    if len(files) != len(paths) or files[-1].suffix.lower() != ".bin":
        raise UserError(f"Give one .bin file for each split, not {' and '.join(map(str, paths))}.")
    return files


def open_bins(
    files: list[Path], name: str
) -> tuple[list[DiskArray], list[str], Tokenizer | None, int]:
    """The files in place, their hashes, their tokenizer if it is known, and the vocabulary size."""
    contents = [digest([file]) for file in files]
    largest = max(map(_largest_id, files))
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
    if largest >= vocab_size:
        raise UserError(
            f"{' or '.join(map(str, files))} holds the id {largest}, but the vocabulary has "
            f"{vocab_size} tokens. Set data.tokenizer to the one that wrote these 16-bit ids."
        )
    return [DiskArray(file, "<u2") for file in files], contents, tokenizer, vocab_size


def _largest_id(file: Path) -> int:
    if file.stat().st_size % 2:
        raise UserError(f"{file} has an odd number of bytes, so it is not a file of 16-bit ids.")

    def scan(_: Path) -> int:
        ids = DiskArray(file, "<u2")
        return max(
            (int(ids.read(i, i + BLOCK).max()) for i in range(0, len(ids), BLOCK)), default=0
        )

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
