"""Messages, on the terminal and in train.log. Only rank 0 speaks. Imports no torch."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

log = logging.getLogger("isotrain")


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "unprinted", False):
            prefix = "Note: " if record.levelno >= logging.WARNING else ""
            # Through `print`, which the progress bar redirects. A closed pipe ends no run.
            with contextlib.suppress(OSError):
                print(prefix + record.getMessage(), flush=True)


def setup(speaks: bool) -> None:
    """Only rank 0 speaks. A forked worker starts afresh."""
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
