"""Finding the user's files, and opening them as text however they were saved."""

import codecs
import glob
import gzip
import io
import logging
import os
import re
import unicodedata
import weakref
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TextIO

import charset_normalizer

from isotrain.data.readers.split_names import Places, by_split, split_name
from isotrain.errors import UserError, suggest

# One logger for all readers, so that the cache can repeat what was said when it was built.
log = logging.getLogger(__package__)

Paths = str | Path | Sequence[str | Path]
PathKey = str | list[str] | None  # what `data.path` and its like hold

BLOCK = 2**18
STRAY = re.compile(r"\.|~\$|(__macosx|@eadir|thumbs\.db|desktop\.ini|readme(\..*)?)$", re.I)
BACKUP = re.compile(r"[~#]$|\.(bak|backup|old|orig|save|swp|tmp)$", re.I)
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_OPENED: weakref.WeakSet[io.BufferedReader] = weakref.WeakSet()


def suffix(file: Path) -> str:
    """The extension that tells the format: `.csv` for `A.CSV.gz`."""
    return Path(file.name.lower().removesuffix(".gz").removesuffix(".gzip")).suffix


def plain(name: str) -> str:
    """A name without the differences that people do not see or mean."""
    return " ".join(unicodedata.normalize("NFKC", name).strip("\ufeff\u200b").casefold().split())


def entries(path: Paths) -> list[Path]:
    listed = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not listed or not all(isinstance(entry, str | os.PathLike) for entry in listed):
        raise UserError(f"Expected a path or a list of paths, not {path!r:.100}.")
    return [Path(entry).expanduser() for entry in listed]


def find_places(path: Paths, suffixes: Collection[str], folders_only: bool = False) -> Places:
    """A file, the files of a known format below a folder, a glob's matches, or a list of these."""
    end = -1 if folders_only else None
    return [(f, parts[:end]) for entry in entries(path) for f, parts in _find(entry, suffixes)]


def find_files(path: Paths, suffixes: Collection[str]) -> list[Path]:
    return [file for file, _ in find_places(path, suffixes)]


def find_splits(path: Paths, val_path: Paths | None, suffixes: Collection[str]) -> list[list]:
    """The training files and, if there are any, the validation files."""
    return split_files(path, val_path, None, suffixes)[0]


def split_files(
    path: Paths, val_path: Paths | None, test_path: Paths | None, suffixes: Collection[str]
) -> tuple[list[list[Path]], list[Path]]:
    """What `find_splits` gives, and the test files."""
    places = split_places(path, val_path, test_path, suffixes)
    train, val, test = ([file for file, _ in part] for part in places)
    return [train, val] if val else [train], test


def split_places(
    path: Paths,
    val_path: Paths | None,
    test_path: Paths | None,
    suffixes: Collection[str],
    folders_only: bool = False,
) -> list[Places]:
    """The training, validation and test files. With `folders_only`, no file's name is looked at."""

    def find(paths: Paths) -> list[Places]:
        end = -1 if folders_only else None
        return [[(f, parts[:end]) for f, parts in _find(e, suffixes)] for e in entries(paths)]

    def resolved(places: Places) -> set[Path]:
        return {file.resolve() for file, _ in places}

    sources, keys = find(path), {"val": val_path, "test": test_path}
    given = {role: [p for f in find(key) for p in f] for role, key in keys.items() if key}
    if held := set().union(*map(resolved, given.values())):
        others = [[p for p in source if p[0].resolve() not in held] for source in sources]
        sources = others if any(others) else sources
    splits: dict[str, Places] = {"train": [], "val": [], "test": []}
    for entry, source in zip(entries(path), sources, strict=True):
        for role, part in _named_splits(entry, source, len(sources) > 1).items():
            splits[role] += part
    for role, part in given.items():
        repeats = resolved(part) >= resolved(splits["train"])
        if repeats and not splits[role]:
            log.warning(f"data.{role}_path holds the training data, so nothing is held out in it.")
        if not (repeats and splits[role]):  # the same folder twice means its own splits
            splits[role] = part
    _warn_of_repeats(splits)
    return list(splits.values())


def _named_splits(entry: Path, places: Places, listed: bool) -> dict[str, Places]:
    if not (splits := by_split(places)):
        for name in sorted({n for _, parts in places for n in parts} | {entry.name} - {""}):
            found = split_name(name) if listed or name != entry.name else None
            if found and found.role != "train" and len(found.rest) < 2:
                log.warning(
                    f"'{name}' is training data, though named like a split. If it is one, name it "
                    f"in data.{found.role}_path."
                )
                break
        return {"train": places}
    found_splits = "; ".join(
        f"{role}, from {part[0][0]}" + f" and {len(part) - 1:,} more" * (len(part) > 1)
        for role, part in splits.items()
    )
    if "train" not in splits:
        raise UserError(f"{entry} has no training split, only {found_splits}.")
    log.info(f"{entry} holds splits: {found_splits}.")
    used = {file for part in splits.values() for file, _ in part}
    if left := [file for file, _ in places if file not in used]:
        log.warning(f"Skipped {len(left)} file(s) outside the splits, such as {left[0]}.")
    return splits


def _warn_of_repeats(splits: dict[str, Places]) -> None:
    seen: dict[tuple[int, int], tuple[str, Path]] = {}
    for role, file in ((role, file) for role, part in splits.items() for file, _ in part):
        with reading(file):
            stat = file.stat()
        earlier = seen.get((stat.st_dev, stat.st_ino))
        if earlier and (earlier[0] == role or earlier[1] != file):
            log.warning(f"{file} is the same file as {earlier[1]}, so it is read twice.")
            return
        seen[stat.st_dev, stat.st_ino] = role, file


def _find(root: Path, suffixes: Collection[str]) -> Places:
    if root.is_file():
        return [(root, ())]
    if root.is_dir():
        found = list(_walk(root))
        files = [file for file in found if suffix(file) in suffixes]
        if not files:
            raise UserError(f"{root} holds no file that ends in {', '.join(sorted(suffixes))}.")
        if others := sorted(set(found) - set(files)):
            log.warning(f"Skipped {len(others)} file(s) of other formats, such as {others[0]}.")
    else:
        root, files = _glob(root)
    # File systems differ in order, in letter case and in how they store accents.
    files.sort(key=lambda file: (plain(file.as_posix()), file))
    return [(file, file.parts[len(root.parts) :]) for file in files]


def _walk(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> NoReturn:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.")

    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        above = here.parents[: len(here.parts) - len(root.parts)]
        if any(map(here.samefile, above)):
            log.warning(f"Skipped {here}, a link to a folder that holds it.")
            folders.clear()
            continue
        folders[:] = [name for name in folders if not STRAY.match(name)]
        yield from (here / name for name in names if not STRAY.match(name))


def _glob(path: Path) -> tuple[Path, list[Path]]:
    """The folder in which the pattern begins, and its matches. Brackets may be part of a name."""
    root = next((parent for parent in path.parents if parent.is_dir()), path)
    pattern = path.relative_to(root)
    for spelling in str(pattern), str(pattern).replace("[", "[[]"):
        files = [
            root / match
            for match in map(Path, glob.glob(spelling, root_dir=root, recursive=True))
            if (root / match).is_file()
            and not any(STRAY.match(name) and name not in pattern.parts for name in match.parts)
        ]
        backups = {f for f in files if BACKUP.search(f.name) and not BACKUP.search(path.name)}
        if backups:
            log.warning(f"Skipped {len(backups)} backup file(s), such as {min(backups)}.")
        if files := [file for file in files if file not in backups]:
            return root, files
    if path.exists():
        raise UserError(f"{path} is a pipe or a device. Data is read twice, so save it to a file.")
    if re.search(r"[*?]", str(path)):
        raise UserError(f"No file matches {path}.")
    hint = suggest(pattern.parts[0], os.listdir(root))
    raise UserError(f"{path} does not exist. {hint if len(hint) < 120 else ''}".strip())


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Turn a failure to read into a message that names the file."""
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {file}: {getattr(error, 'strerror', 0) or error}.") from None


@contextmanager
def open_text(file: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a file, gzipped or not, with every line ending read as \\n.

    `encoding` is what `text_encoding` gave, for a file that is opened many times.
    """
    encoding = encoding or text_encoding(file)
    with reading(file), io.TextIOWrapper(open_bytes(file), encoding) as stream:
        yield stream


def open_bytes(file: Path) -> gzip.GzipFile | io.BufferedReader:
    with file.open("rb") as stream:
        gzipped = stream.read(2) == b"\x1f\x8b"
    opened = gzip.GzipFile(file) if gzipped else file.open("rb")
    _OPENED.add(getattr(opened, "fileobj", opened))  # type: ignore[arg-type]
    return opened


def bytes_read(file: Path) -> int:
    """How far the reading of a file has come, for a progress bar."""
    return max((s.tell() for s in _OPENED if s.name == str(file) and not s.closed), default=0)


def text_encoding(file: Path, stated: str | None = None) -> str:
    """An encoding in which the whole file is valid. `stated` is `data.encoding`."""
    with reading(file), open_bytes(file) as stream:
        blocks = iter(lambda: stream.read(BLOCK), b"")
        # ASCII fits most encodings, so the sample begins where the file stops being ASCII.
        sample = next((b for b in blocks if not b.isascii() or 0 in b), b"") + stream.read(BLOCK)
        marked = next((name for mark, name in MARKS.items() if sample.startswith(mark)), None)
        encoding = marked or stated or _guess(file, sample)
        try:
            "".encode(encoding)
        except LookupError:
            raise UserError(f"data.encoding={stated} is unknown. Try cp1250 or gbk.") from None
        if stated and not marked and not sample.isascii() and not _fault(file, "utf-8"):
            if codecs.lookup(stated).name not in ("utf-8", "utf-8-sig"):
                log.warning(f"{file} is valid UTF-8, so data.encoding={stated} is not for it.")
            return "utf-8"
        fault = _fault(file, encoding)
    if fault and encoding == "utf-8" and sample[:4096].count(0) > 4:
        raise UserError(
            f"{file} is not text. Unpack it if it is an archive; save it as CSV if it is a "
            "spreadsheet, or as plain text if it is a document."
        )
    if fault:
        raise UserError(
            f"{file}, {fault}. The file is damaged, mixes encodings, or has another one. "
            "Set data.encoding, or save it as UTF-8."
        )
    return encoding


def _guess(file: Path, sample: bytes) -> str:
    # Left to choose among all, the library takes some valid UTF-8 for UTF-16, and a damaged
    # UTF-8 file for Windows-1252. Its default threshold refuses plain French.
    wide = sample.count(0) > len(sample) / 16
    ascii, utf8 = (len(sample.decode(name, "ignore").encode()) for name in ("ascii", "utf-8"))
    if not wide and utf8 - ascii >= 0.05 * (len(sample) - ascii):
        return "utf-8"
    names = (
        {"utf_16_le": "UTF-16LE", "utf_16_be": "UTF-16BE"} if wide else {"cp1252": "Windows-1252"}
    )
    match = charset_normalizer.from_bytes(sample, threshold=1.5, cp_isolation=list(names)).best()
    if match is None or "\0" in str(match):
        return "utf-8"
    log.warning(f"{file} is not UTF-8; assumed {names[match.encoding]}. If not, set data.encoding.")
    return match.encoding


def _fault(file: Path, encoding: str) -> str | None:
    """Where the file first fails to be text in this encoding."""
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with open_bytes(file) as stream:
        try:
            while block := stream.read(BLOCK):
                text, nul, _ = decoder.decode(block).partition("\0")
                line += text.count("\n")
                if nul:
                    return f"line {line}: a NUL byte, which text never holds"
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(encoding, "ignore").count("\n")
            return f"line {line}: not valid {encoding.upper().removesuffix('-SIG')}"
    return None
