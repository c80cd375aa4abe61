"""Start workers and watch over them.

torch's elastic launcher takes over the parent's signals, passes Ctrl-C on a second time and ends
workers on its own clock, none of which suits a run that saves before it stops.
"""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from isotrain.errors import Interrupted, Refused, RunFailed, is_refusal
from isotrain.launch import console, debugger
from isotrain.launch.failures import cause_of_death, explain_failure
from isotrain.launch.hardware import LOOPBACK, cores
from isotrain.launch.processes import exit_with_parent, import_quickly, unshare_file_positions
from isotrain.launch.ranks import Ranks
from isotrain.launch.signals import catching_signals, share_stop_flag, stop_requested
from isotrain.zero.torch_internals import DYNAMO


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
    # A fork skips the imports. It is unsafe with CUDA, on macOS, or once torch has started threads.
    fork = device == "cpu" and sys.platform == "linux" and not _torch_has_threads()
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    if fork:
        _end_openmp_threads()
        import_quickly(DYNAMO)  # every optimizer does: pay for it once
        gc.freeze()  # or each worker's collector would copy every page that the imports filled
    share_stop_flag(stop := context.RawValue(ctypes.c_int, 0))
    workers: dict[Connection, Any] = {}
    with tempfile.TemporaryDirectory() as folder, catching_signals():
        try:
            for rank in range(size):
                receiver, sender = context.Pipe()
                place = (rank, size, device, timeout, f"file://{folder}/rendezvous")
                worker = context.Process(target=_work, args=(function, sender, stop, *place))
                with _start_method_known():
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


@contextlib.contextmanager
def _start_method_known() -> Iterator[None]:
    """A spawned process is told its parent's default method, and dies on joblib's "loky"."""
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(method, force=True)


def _end_openmp_threads() -> None:
    """A forked process would wait for ever for the threads of its parent's last large product."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(1)  # omp_pause_soft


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
            message = None
            with contextlib.suppress(EOFError, ConnectionError):
                message = pipe.recv() if pipe.poll() else None
            if isinstance(message, debugger.Prompt):
                debugger.answer(pipe, message)
                continue
            rank = ranks.pop(pipe)
            if message is None:
                workers[pipe].join(1)
                if stop_requested():  # the signal came while it was importing, with no handler yet
                    raise Interrupted(stop_requested())
                message = (0.0, RunFailed(cause_of_death(rank, workers[pipe].exitcode)))
            failed_at, value = message
            if failed_at is None:
                results[rank] = value
            else:
                errors.append(message)
                # Long enough for rank 0 to notice, and to close its logs.
                deadline = min(deadline, time.monotonic() + 2)
        if stop_requested() and deadline == float("inf"):
            if grace_period is None:
                raise Interrupted(stop_requested())
            console.log.info("Stopping after this update. Ctrl-C stops at once, without saving.")
            deadline = time.monotonic() + grace_period
    if errors:
        raise min(errors, key=lambda error: error[0])[1]  # later ones only say that a peer has gone
    if ranks:
        console.log.warning(f"checkpoint.grace_period={grace_period} s passed with no save.")
        raise Interrupted(stop_requested())
    return results[0]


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
    share_stop_flag(stop)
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
            if rank == 0:
                debugger.ask_through(pipe)
            else:
                debugger.ignore_breakpoints()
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
