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
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TextIO

import chardet

from isotrain.data.readers.left_out import BACKUP, is_about_data, unread_data
from isotrain.data.readers.split_names import Places, by_split, split_name, words_in
from isotrain.errors import UserError, suggest

# One logger for all readers, so that the cache can repeat what was said when it was built.
log = logging.getLogger(__package__)

Paths = str | Path | Sequence[str | Path]
PathKey = str | list[str] | None  # what `data.path` and its like hold

BLOCK = 2**18
STRAY = re.compile(r"\.|~\$|(__macosx|@eadir|thumbs\.db|desktop\.ini|readme(\..*)?)$", re.I)
MARKS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE
# Without DOS and mainframe code pages, and UTF-7, which short texts fit by chance.
ERAS = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO
ERAS |= chardet.EncodingEra.LEGACY_MAC
LEAST_CONFIDENCE = 0.04  # chardet's; right answers for one repeated line begin here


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


def split_files(
    path: Paths, val_path: Paths | None, test_path: Paths | None, suffixes: Collection[str]
) -> tuple[list[list[Path]], list[Path]]:
    """The training files and any validation files, and the test files."""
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

    def resolved(places: Places) -> set[Path]:
        return {file.resolve() for file, _ in places}

    sources = [find_places(entry, suffixes, folders_only) for entry in entries(path)]
    keys = {"val": val_path, "test": test_path}
    given = {role: find_places(key, suffixes, folders_only) for role, key in keys.items() if key}
    if held := set().union(*map(resolved, given.values())):
        others = [[p for p in source if p[0].resolve() not in held] for source in sources]
        sources = others if any(others) else sources
    splits: dict[str, Places] = {"train": [], "val": [], "test": []}
    for entry, source in zip(entries(path), sources, strict=True):
        for role, part in _named_splits(entry, source, folders_only).items():
            splits[role] += part
    for role, part in given.items():
        repeats = resolved(part) >= resolved(splits["train"])
        if not (repeats and splits[role]):  # the same folder twice means its own splits
            splits[role] = part
    # A link may put an image into a second class.
    return [part if folders_only else _once(part) for part in splits.values()]


def _once(places: Places) -> Places:
    """A file that is reached twice is read once, or a text would be validated on its own copy."""
    first: dict[tuple[int, int], tuple[Path, tuple[str, ...]]] = {}
    for file, parts in places:
        with reading(file):
            stat = file.stat()
        if (identity := (stat.st_dev, stat.st_ino or len(first))) in first:
            log.info(f"{file} is the same file as {first[identity][0]}, and is read once.")
        first.setdefault(identity, (file, parts))
    return list(first.values())


def _named_splits(entry: Path, places: Places, folders_only: bool) -> dict[str, Places]:
    if not (splits := by_split(places)):
        _check_no_split(entry, places, folders_only)
        return {"train": places}
    found_splits = "; ".join(
        f"{role}, from {part[0][0]}" + f" and {len(part) - 1:,} more" * (len(part) > 1)
        for role, part in splits.items()
    )
    if "train" not in splits:
        raise UserError(f"{entry} has no training split, only {found_splits}.")
    log.info(f"{entry} holds splits: {found_splits}.")
    used = {file for part in splits.values() for file, _ in part}
    if left := [file for file, _ in places if file not in used and not is_about_data(file)]:
        raise UserError(
            f"{entry} has {len(left)} file(s) outside its splits, such as {left[0]}. Move them, "
            "or name each split's files in data.path, data.val_path and data.test_path."
        )
    return splits


def _check_no_split(entry: Path, places: Places, folders_only: bool) -> None:
    """Refuse `sms_test.csv` beside `sms.csv`. `blood_test.txt` is a document, `valid/` a class."""
    names = {name: split_name(name) for name in {n for _, parts in places for n in parts}}
    held = {name: found for name, found in names.items() if found and found.role != "train"}
    if not held or all(held.keys() & set(parts) for _, parts in places):
        return  # the user chose these files
    stems = {(), *(words_in(name) for name in names.keys() - held.keys())}
    for file, parts in places:
        for name in filter(held.__contains__, parts):
            role, _, rest = held[name]
            is_table = name == file.name and suffix(file) not in ("", ".txt", ".text", ".md")
            is_class = folders_only and name == parts[-1]
            is_twin = name == parts[0] and rest in stems and not name.lower().endswith(".md")
            if is_table or (is_twin and not is_class):
                raise UserError(
                    f"'{name}' in {entry} is named like a split, but would be trained on. Name it "
                    f"in data.{role}_path. To train on it, list it by itself in data.path."
                )


def _find(root: Path, suffixes: Collection[str]) -> Places:
    if root.is_file():
        return [(root, ())]
    if root.is_dir():
        found = list(_walk(root))
        files = [file for file in found if suffix(file) in suffixes]
        if not files:
            raise UserError(f"{root} holds no file that ends in {', '.join(sorted(suffixes))}.")
        others = sorted(set(found) - set(files))
        if unread := unread_data(others, files, images=".png" in suffixes):
            raise UserError(
                f"{root} has {len(unread)} file(s) that look like data but cannot be read as "
                f"this kind, such as {unread[0]}. Unpack, convert or move them, or name the "
                f"others by a glob: '{root}/**/*{files[0].suffix}'"
            )
        if others:
            log.info(f"Skipped {len(others)} file(s) of other formats, such as {others[0]}.")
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
            log.info(f"Skipped {here}, a link to a folder that holds it.")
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
            log.info(f"Skipped {len(backups)} backup file(s), such as {min(backups)}.")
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
def open_text(file: Path, encoding: str) -> Iterator[TextIO]:
    """Open a file, gzipped or not, with every line ending read as \\n."""
    with reading(file), io.TextIOWrapper(open_bytes(file), encoding) as stream:
        yield stream


def open_bytes(file: Path) -> gzip.GzipFile | io.BufferedReader:
    with file.open("rb") as stream:
        gzipped = stream.read(2) == b"\x1f\x8b"
    return gzip.GzipFile(file) if gzipped else file.open("rb")


def text_encoding(file: Path, stated: str | None = None) -> str:
    """An encoding in which the whole file is valid. `stated` is `data.encoding`."""
    with reading(file), open_bytes(file) as stream:
        blocks = iter(lambda: stream.read(BLOCK), b"")
        # ASCII fits most encodings, so the sample begins where the file stops being ASCII.
        sample = next((b for b in blocks if not b.isascii() or 0 in b), b"") + stream.read(BLOCK)
        try:
            "".encode(stated or "utf-8")
        except LookupError:
            raise UserError(f"data.encoding={stated} is unknown. Try cp1250 or gbk.") from None
        marked = sample.startswith(MARKS)
        if not marked and 0 not in sample and not _fault(file, "utf-8"):
            return "utf-8"  # also beside files that have the stated encoding
        encoding = stated if stated and not marked else _detect(file, sample)
        fault = _fault(file, encoding)
    if fault:
        raise UserError(
            f"{file}, {fault}. The file is damaged, mixes encodings, or has another one. "
            "Set data.encoding, or save it as UTF-8."
        )
    if not (marked or stated):
        log.warning(f"{file} is not UTF-8; assumed {encoding}. If not, set data.encoding.")
    return encoding


def _detect(file: Path, sample: bytes) -> str:
    """UTF-8 stands for "unknown": the line where that fails is what the user needs to see."""
    telling = [line for line in sample.splitlines() if not line.isascii()]
    if len(telling) >= 3 and 0 not in sample:  # lines of ASCII would make any file look English
        sample = b"\n".join(telling)
    found = chardet.detect(sample, prefer_superset=True, encoding_era=ERAS, max_bytes=4 * BLOCK)
    if found["encoding"] is None:
        raise UserError(
            f"{file} is not text. Unpack it if it is an archive; save it as CSV if it is a "
            "spreadsheet, or as plain text if it is a document."
        )
    if found["encoding"].lower().startswith("utf"):
        return found["encoding"]
    ascii, utf8 = (len(sample.decode(name, "ignore").encode()) for name in ("ascii", "utf-8"))
    is_damaged_utf8 = utf8 - ascii > (len(sample) - ascii) / 2
    sure = found["confidence"] >= LEAST_CONFIDENCE and not is_damaged_utf8
    return found["encoding"] if sure else "utf-8"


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
