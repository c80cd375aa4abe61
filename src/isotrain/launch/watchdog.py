"""Notice that a rank is stuck, and say where. Imports no torch.

Loading a batch, a pass and a step are watched. Hooks of evaluation and saves may take any time.
"""

import contextlib
import ctypes
import faulthandler
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

_DUMP = signal.SIGURG  # which a process without a handler ignores
_FRAMES = 12
# Peers that wait for a stuck rank are silent too. They time out first, and leave it standing.
_PEERS_FIRST = 5.0

# It changes whenever watched work begins or ends, and is 0 outside such work.
_progress: Any = ctypes.c_long(0)
_depth, _ticks = 0, 0


def share_progress(counter: Any) -> None:
    """Count in shared memory from now on, where a parent can see it."""
    global _progress
    _progress = counter


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Work that may take `timeout` seconds. Watched work inside it starts the clock again."""
    _tick(1)
    try:
        yield
    finally:
        _tick(-1)


def _tick(deeper: int) -> None:
    global _depth, _ticks
    _depth, _ticks = _depth + deeper, _ticks + 1
    _progress.value = _ticks if _depth and not sys.gettrace() else 0  # a debugger may take any time


def rest() -> None:
    """Stop the clock until the next watched work begins or ends."""
    _progress.value = 0


class Clock:
    """How long a rank has been silent. Ask it several times a second."""

    def __init__(self, counter: Any, timeout: float, ranks: int) -> None:
        self._counter, self._limit = counter, timeout + _PEERS_FIRST * (ranks > 1)
        self._seen, self._silence, self._asked = 0, 0.0, time.monotonic()

    def has_run_out(self, frozen: bool = False) -> bool:
        now, value = time.monotonic(), self._counter.value
        silent = value == self._seen and (value or frozen)
        # A longer gap means that the watcher was suspended too, as by Ctrl-Z.
        self._silence = self._silence + min(now - self._asked, 1) if silent else 0.0
        self._seen, self._asked = value, now
        return self._silence > self._limit


def is_frozen(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def dump_stacks_to(file: Path) -> None:
    """Let `report` see into this process and its forks, even while they hold the GIL."""
    faulthandler.register(_DUMP, file.open("a"))


def report(rank: int, pid: int, file: Path, timeout: float) -> str:
    """What to say of a stuck rank, with its Python stack and those of its loader's workers."""
    lines = [f"Rank {rank} is stuck: it made no progress for timeout={timeout:g} seconds."]
    with contextlib.suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        forks = [child for child in process.children() if child.cmdline() == process.cmdline()]
        stacks = {_stack(process, file): "Its stack"}
        for fork in forks:
            stacks.setdefault(_stack(fork, file), "A loader worker's stack")
        lines += [f"{whose}, innermost first:\n{text}" for text, whose in stacks.items() if text]
    return "\n".join(lines)


def _stack(process: psutil.Process, file: Path) -> str:
    start, text = file.stat().st_size, ""
    process.send_signal(_DUMP)
    process.resume()  # one that was stopped cannot answer
    for _ in range(20):
        time.sleep(0.05)
        before, text = text, file.read_bytes()[start:].decode(errors="replace")
        if text and text == before:
            break
    main_thread = text.rpartition("(most recent call first):\n")[2]  # which is written last
    return "\n".join(main_thread.splitlines()[:_FRAMES])


@contextlib.contextmanager
def guarding(rank: int, ranks: int, timeout: float, end: Callable[[str], None]) -> Iterator[None]:
    """For a launcher's rank, which no parent of ours watches. A thread calls `end(report)`."""
    done = threading.Event()

    def watch(file: Path) -> None:
        clock = Clock(_progress, timeout, ranks)
        while not done.wait(0.5):
            if clock.has_run_out():
                end(report(rank, psutil.Process().pid, file, timeout))

    with tempfile.NamedTemporaryFile() as stacks:
        dump_stacks_to(file := Path(stacks.name))
        threading.Thread(target=watch, args=[file], daemon=True).start()
        try:
            yield
        finally:
            done.set()
            faulthandler.unregister(_DUMP)
