"""Finding the user's files, and opening them as text however they were saved."""

import codecs
import glob
import gzip
import io
import logging
import os
import re
import unicodedata
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TextIO

from isotrain.errors import UserError, suggest

# One logger for all readers, so that the cache can repeat what was said when it was built.
log = logging.getLogger(__package__)

BLOCK = 2**18
STRAY = re.compile(r"\.|~\$|(__macosx|@eadir|thumbs\.db|desktop\.ini|readme(\..*)?)$", re.I)
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def suffix(file: Path) -> str:
    """The extension that tells the format: `.csv` for `A.CSV.gz`."""
    return Path(file.name.lower().removesuffix(".gz").removesuffix(".gzip")).suffix


def find_files(path: str | Path, suffixes: Collection[str]) -> list[Path]:
    """A file, the files of a known format below a folder, or the matches of a glob."""
    root = Path(path).expanduser()
    if root.is_file():
        return [root]
    if root.is_dir():
        found = list(_walk(root))
        files = [file for file in found if suffix(file) in suffixes]
        if not files:
            raise UserError(f"{root} holds no file that ends in {', '.join(sorted(suffixes))}.")
        if others := sorted(set(found) - set(files)):
            log.warning(f"Skipped {len(others)} file(s) of other formats, such as {others[0]}.")
    else:
        matches = map(Path, glob.glob(str(root), recursive=True))
        files = [file for file in matches if file.is_file() and not STRAY.match(file.name)]
        if not files:
            _missing(root)
    # File systems differ in order, in letter case and in how they store accents.
    return sorted(files, key=lambda file: (plain(file.as_posix()), file))


def find_splits(path: str | Path, val_path: str | None, suffixes: Collection[str]) -> list[list]:
    """The training files and, if given, the validation files, which may lie among them."""
    train = find_files(path, suffixes)
    if val_path is None:
        return [train]
    val = find_files(val_path, suffixes)
    held = {file.resolve() for file in val}
    return [[file for file in train if file.resolve() not in held] or train, val]


def plain(name: str) -> str:
    """A name without the differences that people do not see or mean."""
    return " ".join(unicodedata.normalize("NFKC", name).strip("\ufeff\u200b").casefold().split())


def _walk(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> NoReturn:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.")

    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not STRAY.match(name)]
        yield from (Path(folder, name) for name in names if not STRAY.match(name))


def _missing(path: Path) -> NoReturn:
    if path.exists():
        raise UserError(f"{path} is a pipe or a device. Data is read twice, so save it to a file.")
    if re.search(r"[*?]", str(path)):
        raise UserError(f"No file matches {path}.")
    lost = next(part for part in [path, *path.parents] if part.parent.exists())
    hint = suggest(lost.name, os.listdir(lost.parent)) if lost.parent.is_dir() else ""
    raise UserError(f"{path} does not exist. {hint if len(hint) < 120 else ''}".strip())


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turn a failure to read into a message that names the file."""
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {file}: {getattr(error, 'strerror', 0) or error}.") from None


@contextmanager
def open_text(file: Path) -> Iterator[TextIO]:
    """Open a file, gzipped or not, in its own encoding, with every line ending read as \\n."""
    with reading(file):
        encoding = _encoding(file)
        with io.TextIOWrapper(open_bytes(file), encoding) as stream:
            yield stream


def open_bytes(file: Path) -> gzip.GzipFile | io.BufferedReader:
    with file.open("rb") as stream:
        gzipped = stream.read(2) == b"\x1f\x8b"
    return gzip.GzipFile(file) if gzipped else file.open("rb")


def _encoding(file: Path) -> str:
    with open_bytes(file) as stream:
        head = stream.read(4096)
    encoding = next((name for mark, name in MARKS.items() if head.startswith(mark)), None)
    even, odd = head[::2].count(0), head[1::2].count(0)
    if not encoding and max(even, odd) > 10 * min(even, odd) + len(head) / 16:
        encoding = "utf-16-le" if odd > even else "utf-16-be"
        log.warning(f"{file} has no byte-order mark; assumed {encoding.upper()}.")
    if not encoding and even + odd > 4:
        raise UserError(
            f"{file} is not text. Unpack it if it is an archive; save it as CSV if it is a "
            "spreadsheet, or as plain text if it is a document."
        )
    line = _first_bad_line(file, encoding or "utf-8")
    if line is None:
        return encoding or "utf-8"
    if not encoding and _is_western(file):
        log.warning(f"{file}, line {line}: not UTF-8; assumed Windows-1252.")
        return "cp1252"
    raise UserError(
        f"{file}, line {line}: not valid {(encoding or 'utf-8').upper().removesuffix('-SIG')}. The "
        "file is damaged, mixes encodings, or has one that cannot be guessed. Save it as UTF-8."
    )


def _first_bad_line(file: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with open_bytes(file) as stream:
        try:
            while block := stream.read(BLOCK):
                text, nul, _ = decoder.decode(block).partition("\0")
                line += text.count("\n")
                if nul:
                    raise UserError(f"{file}, line {line}: a NUL byte, which text never holds.")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].decode(error.encoding, "ignore").count("\n")
    return None


def _is_western(file: Path) -> bool:
    """Whether Windows-1252 is plausible: mostly ASCII, and UTF-8 only here and there by chance."""
    size = english = valid = 0
    with open_bytes(file) as stream:
        while block := stream.read(BLOCK):
            size += len(block)
            english += len(block.decode("ascii", "ignore"))
            valid += len(block.decode("utf-8", "ignore").encode())
    plausible = english > 0.7 * size and valid - english < 0.05 * (size - english)
    return plausible and _first_bad_line(file, "cp1252") is None
