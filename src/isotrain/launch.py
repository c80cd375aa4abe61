"""Start workers and watch over them.

torch's elastic launcher takes over the parent's signals, passes Ctrl-C on a second time and ends
workers on its own clock, none of which suits a run that saves before it stops.
"""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil
import torch

from isotrain.errors import Interrupted, Refused, RunFailed, describe, is_refusal
from isotrain.hardware import LOOPBACK, cores
from isotrain.ranks import Ranks
from isotrain.targets import import_quickly
from isotrain.tracking import console

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_REMEDIES = (
    "sharding=auto",
    "more processes",
    "a smaller trainer.micro_batch_size",
    "precision=bf16_weights",
    "optimizer=auto",
    "a smaller model or shorter samples",
)
_LOST_PEER = re.compile(
    r"Timed out \w+ \d+ ?\w+|Connection \w+ by peer|timeout caused pair closure"
)

# The signal that asked this run to stop, or 0. A parent shares it with its workers.
_stop: Any = ctypes.c_int(0)


def stop_requested() -> int:
    return _stop.value


@contextlib.contextmanager
def catching_signals() -> Iterator[None]:
    """The first signal asks for a stop at the end of the update; a second Ctrl-C raises."""

    def handle(number: int, frame: object) -> None:
        if _stop.value and number == signal.SIGINT:
            raise Interrupted(number)
        _stop.value = _stop.value or number

    previous = {number: signal.signal(number, handle) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def launch(
    function: Callable[[Ranks], Any],
    device: str,
    size: int,
    timeout: float,
    grace_period: float | None,
) -> Any:
    """Call `function` on `size` fresh workers, and return rank 0's result.

    With no `grace_period` there is nothing to save, and a signal ends them at once.
    """
    global _stop
    # A fork skips the imports. It is unsafe with CUDA, on macOS, or once torch has started threads.
    fork = device == "cpu" and sys.platform == "linux" and not _torch_has_threads()
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    if fork:
        import_quickly("torch._dynamo")  # every optimizer does: pay for it once
        gc.freeze()  # or each worker's collector would copy every page that the imports filled
    _stop = context.RawValue(ctypes.c_int, 0)
    workers: dict[Connection, Any] = {}
    with tempfile.TemporaryDirectory() as folder, catching_signals():
        try:
            for rank in range(size):
                receiver, sender = context.Pipe(duplex=False)
                place = (rank, size, device, timeout, f"file://{folder}/rendezvous")
                worker = context.Process(target=_work, args=(function, sender, _stop, *place))
                worker.start()
                sender.close()
                workers[receiver] = worker
            return _watch(workers, grace_period)
        finally:
            for worker in workers.values():
                worker.kill()
            for worker in workers.values():
                worker.join()
            console.restore_cursor()


def _torch_has_threads() -> bool:
    """In a CUDA build any backward pass, such as the planner's, may start a thread per device."""
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            names.append((thread / "comm").read_bytes())
    return torch.get_num_threads() > 1 or any(name.startswith(b"pt_autograd") for name in names)


def _watch(workers: dict[Connection, Any], grace_period: float | None) -> Any:
    ranks = {pipe: rank for rank, pipe in enumerate(workers)}
    results, errors = {}, []
    deadline = float("inf")
    while ranks and time.monotonic() < deadline:
        wait([*ranks, *(workers[pipe].sentinel for pipe in ranks)], timeout=0.1)
        # Not the pipe's end alone: a dead worker's own children may still hold it open.
        for pipe in [pipe for pipe in ranks if not workers[pipe].is_alive() or pipe.poll()]:
            rank, message = ranks.pop(pipe), None
            with contextlib.suppress(EOFError):
                message = pipe.recv() if pipe.poll() else None
            if message is None:
                workers[pipe].join(1)
                if _stop.value:  # the signal came while it was importing, with no handler yet
                    raise Interrupted(_stop.value)
                message = (0.0, RunFailed(_cause_of_death(rank, workers[pipe].exitcode)))
            failed_at, value = message
            if failed_at is None:
                results[rank] = value
            else:
                errors.append(message)
                # Long enough for rank 0 to notice, and to close its logs.
                deadline = min(deadline, time.monotonic() + 2)
        if _stop.value and deadline == float("inf"):
            if grace_period is None:
                raise Interrupted(_stop.value)
            console.log.info("Stopping after this update. Ctrl-C stops at once, without saving.")
            deadline = time.monotonic() + grace_period
    if errors:
        raise min(errors, key=lambda error: error[0])[1]  # later ones only say that a peer has gone
    if ranks:
        console.log.warning(f"checkpoint.grace_period={grace_period} s passed with no save.")
        raise Interrupted(_stop.value)
    return results[0]


def _cause_of_death(rank: int, code: int | None) -> str:
    if code == -signal.SIGKILL:
        return f"Rank {rank} was killed (SIGKILL), perhaps for lack of memory.\n{memory_advice()}"
    if code is not None and code < 0:
        return f"Rank {rank} was killed by {signal.Signals(-code).name}."
    return f"Rank {rank} exited with code {code} before it was done."


def _work(
    function: Callable[[Ranks], Any],
    pipe: Connection,
    stop: Any,
    rank: int,
    size: int,
    device: str,
    timeout: float,
    rendezvous: str,
) -> None:
    global _stop
    _stop = stop
    exit_with_parent()
    unshare_file_positions()
    with catching_signals():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal tells the parent too
        try:
            if size > 1:
                os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
                os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(size)
                os.environ |= LOOPBACK
            threads = os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores() // size)))
            torch.set_num_threads(int(threads.partition(",")[0]))
            console.setup(speaks=rank == 0)
            if device == "cuda":  # on a CPU Accelerate adds these, and torch refuses them twice
                rendezvous += f"?rank={rank}&world_size={size}"
            result = function(Ranks(device, timeout, rendezvous))
            sys.stdout.flush()
            pipe.send((None, result if rank == 0 else None))
        except BaseException as error:
            sys.stdout.flush()
            kind = Refused if is_refusal(error) else RunFailed
            pipe.send((time.time(), kind(explain_failure(error, rank if size > 1 else None))))
            os._exit(1)  # closes the sockets now, so that peers stop waiting
        # The parent ends all workers together: leaving first could cut off a peer's last message.
        threading.Event().wait()


def explain_failure(error: BaseException, rank: int | None) -> str:
    text = describe(error)
    where = "The run" if rank is None else f"Rank {rank}"
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
        return f"{where} ran out of memory: {text.splitlines()[-1]}\n{memory_advice()}"
    found = _LOST_PEER.search(str(error))
    if found and rank is not None and isinstance(error, RuntimeError):
        return (
            f"{where} lost contact with another rank ({found[0]}): it failed, its host is down, or "
            "it was silent for `timeout` seconds. `isotrain resume` goes on without it."
        )
    return f"{where} failed:\n{text}" if text.startswith("Traceback") else text


def memory_advice(tried: Collection[str] = ()) -> str:
    return (
        f"What would help: {', '.join(remedy for remedy in _REMEDIES if remedy not in tried)}. "
        "`isotrain plan` with the same overrides shows what each layout needs."
    )


def exit_with_parent() -> None:
    """Leave no process behind, even when the parent dies by kill -9."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def unshare_file_positions() -> None:
    """A fork shares each open file's position, so one process's seek would move another's read."""
    for file in psutil.Process().open_files() if sys.platform == "linux" else ():
        if file.mode == "r":
            own = os.open(f"/proc/self/fd/{file.fd}", os.O_RDONLY)
            os.lseek(own, file.position, os.SEEK_SET)
            os.dup2(own, file.fd, inheritable=False)
            os.close(own)
