"""Write a file so that a kill leaves the old content or the new, never a part."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from isotrain.errors import UserError

DRAFT = ".partial"


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Gives the path of a draft to write. It takes the place of `file` if the block succeeds."""
    draft = file.with_name(file.name + DRAFT)
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            _sync(draft)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # some network disks cannot sync a folder
            _sync(file.parent)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
