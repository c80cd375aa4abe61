"""Filling the cache on several cores, with a progress bar."""

import collections
import itertools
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

from rich.progress import Progress

from isotrain.data.readers.files import bytes_read
from isotrain.launch.hardware import cores
from isotrain.launch.processes import exit_with_parent

WORKERS = ContextVar("workers", default=1)
_SHOW_PROGRESS = ContextVar("show_progress", default=False)
BATCH = 2**17  # characters in one task of a worker
_function: Callable[[Any], Any]  # set in each worker


@contextmanager
def preparing(workers: int | None = None, progress: bool = True) -> Iterator[None]:
    """Data that is built inside this is tokenised by `workers` processes: by default, one per core.

    The cache gets the same bytes as from one. It forks, so use it before a device is touched.
    """
    earlier = WORKERS.set(workers or cores()), _SHOW_PROGRESS.set(progress)
    try:
        yield
    finally:
        WORKERS.reset(earlier[0])
        _SHOW_PROGRESS.reset(earlier[1])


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
    """What `read` gives for each file in turn, under a bar that counts the files' bytes."""
    if not _SHOW_PROGRESS.get():
        yield from itertools.chain.from_iterable(map(read, files))
        return
    sizes, drawn = [file.stat().st_size for file in files], 0.0
    # Drawn from here and not by a thread, because the workers are forked under it.
    with Progress(auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as bar:
        more = f" and {len(files) - 1:,} more" if files[1:] else ""
        task = bar.add_task(f"Reading {files[0].name}{more}".replace("[", r"\["), total=sum(sizes))
        for file, done in zip(files, itertools.accumulate([0, *sizes]), strict=False):
            for item in read(file):
                if time.monotonic() > drawn + 0.1:
                    bar.update(task, completed=done + bytes_read(file), refresh=True)
                    drawn = time.monotonic()
                yield item
        bar.update(task, completed=sum(sizes))
