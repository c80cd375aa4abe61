"""Signals ask a run to stop. It finishes its update and saves first."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from isotrain.errors import Interrupted

STOP_SIGNALS: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
    STOP_SIGNALS += (signal.SIGHUP,)

# The signal that asked this run to stop, or 0. A parent shares it with its workers.
_stop: Any = ctypes.c_int(0)


def share_stop_flag(flag: Any) -> None:
    """Use a flag in shared memory from now on, so that a parent and its workers see one value."""
    global _stop
    _stop = flag


def stop_requested() -> int:
    return _stop.value


def request_stop(number: int, frame: object) -> None:
    """The first signal asks for a stop at the end of the update; a second Ctrl-C raises."""
    if _stop.value and number == signal.SIGINT:
        raise Interrupted(number)
    _stop.value = _stop.value or number


@contextlib.contextmanager
def catching_signals(
    handler: Callable[[int, Any], Any] = request_stop, numbers: Sequence[int] = STOP_SIGNALS
) -> Iterator[None]:
    # Only the main thread may set handlers. One that was set from C cannot be put back.
    numbers = numbers if threading.current_thread() is threading.main_thread() else ()
    previous = {n: signal.signal(n, handler) for n in numbers if signal.getsignal(n) is not None}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
