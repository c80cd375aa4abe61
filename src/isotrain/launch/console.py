"""Messages, on the terminal and in train.log. Only rank 0 speaks. Imports no torch."""

import contextlib
import errno
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

log = logging.getLogger("isotrain")


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "unprinted", False):
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            # Through `print`, which the progress bar redirects. A full disk ends no run here.
            with contextlib.suppress(OSError):
                print(prefix + record.getMessage(), flush=True)


class BrokenPipeSafeStream:
    """A stream that goes on into nothing once its pipe (`| head`) or its terminal has closed."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._ignoring_closed_pipe():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._ignoring_closed_pipe():
            self._stream.flush()

    @contextlib.contextmanager
    def _ignoring_closed_pipe(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "wb") as nothing:
                os.dup2(nothing.fileno(), self._stream.fileno())


def setup(speaks: bool) -> None:
    """Only rank 0 speaks. A forked worker starts afresh."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is not None and stream is getattr(sys, f"__{name}__"):
            setattr(sys, name, BrokenPipeSafeStream(stream))
    log.handlers = [_Printer()] if speaks else [logging.NullHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
    # Hydra's root logger would show each request to the hub, and the making of a font cache.
    for library in ("httpx", "httpx2", "matplotlib"):
        logging.getLogger(library).setLevel(logging.WARNING)


@contextlib.contextmanager
def recording(file: Path) -> Iterator[None]:
    """Append every message to a file too."""
    handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    handler.handleError = lambda record: None  # type: ignore[method-assign]  # a full disk
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()


def record_only(message: str) -> None:
    log.info(message, extra={"unprinted": True})


def restore_cursor() -> None:
    """A worker that is killed under its progress bar leaves the cursor hidden."""
    if sys.stdout.isatty():
        print("\x1b[?25h", end="", flush=True)
