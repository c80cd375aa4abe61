"""What a person sees: messages, train.log and the progress bar. Imports no torch."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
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


class Progress:
    """A bar with the time left on a terminal; one plain line per logged row elsewhere."""

    def __init__(self, done: int, total: int) -> None:
        self._first, self._total, self._began = done, total, time.monotonic()
        self._bar = None
        if sys.stdout.isatty():
            from rich import progress

            self._bar = progress.Progress(
                progress.BarColumn(bar_width=None),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                progress.TextColumn("{task.description}", markup=False),
                refresh_per_second=4,
            )
            self._task = self._bar.add_task("", total=total, completed=done)
            self._bar.start()

    def advance(self, step: int) -> None:
        if self._bar:
            self._bar.update(self._task, completed=step)

    def show(self, step: int, text: str) -> None:
        left = (time.monotonic() - self._began) / (step - self._first) * (self._total - step)
        line = f"step {step}/{self._total}  {text}  {timedelta(seconds=round(left))} left"
        if self._bar:
            self._bar.update(self._task, description=text)
            record_only(line)
        else:
            log.info(line)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
