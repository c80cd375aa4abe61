"""Filling the cache on several cores."""

import collections
import multiprocessing
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from isotrain.data.readers.files import log
from isotrain.launch.hardware import cores
from isotrain.launch.processes import exit_with_parent

WORKERS = ContextVar("workers", default=1)
BATCH = 2**17  # characters in one task of a worker
REPORT_EVERY = 15  # seconds
_function: Callable[[Any], Any]  # set in each worker


@contextmanager
def preparing(workers: int | None = None) -> Iterator[None]:
    """Data that is built inside this is tokenised by `workers` processes: by default, one per core.

    The cache gets the same bytes as from one. It forks, so use it before a device is touched.
    """
    earlier = WORKERS.set(workers or cores())
    try:
        yield
    finally:
        WORKERS.reset(earlier)


def in_workers(
    function: Callable[[Any], Any], items: Iterable[Any], size: Callable[[Any], int]
) -> Iterator[tuple[Any, Any]]:
    """Each item with its result, in order. Only a few batches of about `BATCH` are held."""
    if (workers := WORKERS.get()) == 1:
        yield from ((item, function(item)) for item in items)
        return
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pending: collections.deque[tuple[list, Future]] = collections.deque()
    with ProcessPoolExecutor(workers, context, _start_worker, (function,)) as pool:
        for batch in _batches(items, size):
            pending.append((batch, pool.submit(_apply, batch)))
            if len(pending) > 2 * workers:
                sent, future = pending.popleft()
                yield from zip(sent, future.result(), strict=True)
        for sent, future in pending:
            yield from zip(sent, future.result(), strict=True)


def _batches(items: Iterable[Any], size: Callable[[Any], int]) -> Iterator[list]:
    batch, total = [], 0
    for item in items:
        batch.append(item)
        if (total := total + size(item) + 64) >= BATCH:  # empty items take time too
            yield batch
            batch, total = [], 0
    yield batch


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C, and ends the pool
    exit_with_parent()


def _apply(batch: list) -> list:
    return list(map(_function, batch))


def with_progress(files: Sequence[Path], read: Callable[[Path], Iterable[Any]]) -> Iterator[Any]:
    """What `read` gives for each file in turn, with a sign of life if that takes long."""
    due = time.monotonic() + REPORT_EVERY
    for number, file in enumerate(files, 1):
        for count, item in enumerate(read(file), 1):
            if time.monotonic() >= due:
                log.info(f"Reading file {number:,} of {len(files):,}, {file.name}: item {count:,}")
                due = time.monotonic() + REPORT_EVERY
            yield item
