"""Work that is done once per content, by one process, and arrays that stay on disk."""

import functools
import hashlib
import json
import logging
import os
import shutil
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from isotrain.data import origin
from isotrain.data.readers.files import log, reading, suffix
from isotrain.errors import UserError

SETTLED_NS = 3 * 10**9  # longer than the coarsest file time, FAT's two seconds


def cache_root() -> Path:
    return Path(os.environ.get("ISOTRAIN_CACHE") or "~/.cache/isotrain").expanduser().absolute()


@functools.cache
def readers_version() -> str:
    """A hash of this package's source, so that no entry outlives the code that wrote it."""
    total = hashlib.sha256(metadata.version("chardet").encode())
    for file in sorted(Path(__file__).parent.rglob("[!.]*.py")):
        total.update(file.read_bytes())
    return total.hexdigest()


def cached(
    key: object, files: Sequence[Path], build: Callable[[Path], Any], quiet: bool = False
) -> tuple[Path, Any]:
    """The folder that `build` filled for this key and these files, and the JSON value it returned.

    What the readers said during the build is said at every use, unless `quiet`.
    """
    content = digest(files) if files else None

    def build_if_unchanged(folder: Path) -> Any:
        value = build(folder)
        if files and digest(files) != content:
            raise UserError(f"The data at {files[0]} changed while it was read. Start again.")
        return value

    root = cache_root()
    name = json.dumps([readers_version(), key, content, list(map(suffix, files))])
    folder = root / hashlib.sha256(name.encode()).hexdigest()[:32]
    if (entry := _whole(folder)) is None:
        try:
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                entry = _whole(folder) or _build(folder, build_if_unchanged)
        except OSError as error:
            raise UserError(
                f"Cannot write the data cache {root}: {error.strerror}. "
                "Set ISOTRAIN_CACHE to a writable folder with room."
            ) from None
    for note in [] if quiet else entry["notes"]:
        log.warning(note)
    return folder, entry["value"]


def _whole(folder: Path) -> dict | None:
    try:
        entry = json.loads((folder / "entry.json").read_bytes())
        sizes = {name: (folder / name).stat().st_size for name in entry["sizes"]}
    except (OSError, ValueError):
        return None
    return entry if sizes == entry["sizes"] else None


def _build(folder: Path, build: Callable[[Path], Any]) -> dict:
    notes: dict[str, None] = {}

    def keep(record: logging.LogRecord) -> bool:
        if is_note := record.levelno >= logging.WARNING:
            notes[record.getMessage()] = None
        return not is_note

    shutil.rmtree(folder, ignore_errors=True)  # what a killed build left
    folder.mkdir()
    log.addFilter(keep)
    try:
        value = build(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        log.removeFilter(keep)
    sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}
    # Written last, and not JSON until its last byte: an entry is whole or it does not count.
    text = json.dumps({"value": value, "notes": list(notes), "sizes": sizes})
    (folder / "entry.json").write_bytes(text.encode())
    return json.loads(text)


def file_hashes(files: Iterable[Path]) -> Iterator[bytes]:
    for file in files:
        with reading(file), file.open("rb") as stream:
            yield hashlib.file_digest(stream, "sha256").digest()


def digest(files: Sequence[Path]) -> str:
    """A hash of the files' bytes, remembered for as long as none of them is touched."""

    def read(_: Path | None = None) -> str:
        if size > 10**9:
            log.info(f"Hashing {size / 1e9:,.1f} GB of data, from {files[0]}. This is done once.")
        return hashlib.sha256(b"".join(file_hashes(files))).hexdigest()

    origin.note_files(files)
    stamps, newest, size = hashlib.sha256(), 0, 0
    for file in files:
        with reading(file):
            stat = file.stat()
        # Unlike the modification time, the change time cannot be set back.
        stamp = (file.absolute(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        stamps.update(ascii(stamp).encode())
        newest, size = max(newest, stat.st_ctime_ns, stat.st_mtime_ns), size + stat.st_size
    if time.time_ns() - newest < SETTLED_NS:
        return read()  # another write within the same tick of the clock would leave no trace
    return cached(["digest", stamps.hexdigest()], [], read)[1]


def example_file(name: str, text: str) -> Path:
    """Built-in data as a file, so that it takes the same way as the user's."""
    log.info(f"data.path is not set, so this uses the built-in {Path(name).stem}.")
    return cached([name, text], [], lambda to: (to / name).write_bytes(text.encode()))[0] / name


def write_array(file: Path, parts: Iterable[Any], dtype: str) -> str:
    """Write the parts one after another, and return a hash of the whole."""
    total = hashlib.sha256()
    with file.open("wb") as stream:
        for part in parts:
            data = np.asarray(part, dtype).tobytes()
            total.update(data)
            stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())
    return total.hexdigest()


class DiskArray:
    """A file of integers. It is read piece by piece, so that no page stays resident."""

    def __init__(self, file: Path, dtype: str) -> None:
        self.file, self.dtype = file, np.dtype(dtype)
        self._descriptor = os.open(file, os.O_RDONLY)  # keeps a run alive if the cache is cleared
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple:
        return DiskArray, (self.file, self.dtype.str)

    def __len__(self) -> int:
        return os.fstat(self._descriptor).st_size // self.dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        size = self.dtype.itemsize
        stored = self._bytes(start * size, (stop - start) * size)
        return np.frombuffer(stored, self.dtype).astype(np.int64)

    def _bytes(self, offset: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, offset)
