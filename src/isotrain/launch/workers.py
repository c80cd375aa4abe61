"""Start workers and watch over them.

torch's elastic launcher takes over the parent's signals, passes Ctrl-C on a second time and ends
workers on its own clock, none of which suits a run that saves before it stops.
"""

import contextlib
import ctypes
import functools
import gc
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from isotrain.errors import (
    Died,
    Interrupted,
    LostPeer,
    OutOfMemory,
    Stuck,
)
from isotrain.launch import console, debugger, supervisor, watchdog
from isotrain.launch.failures import failure_of, kills_for_memory, memory_advice
from isotrain.launch.hardware import LOOPBACK, cores
from isotrain.launch.processes import import_quickly, unshare_file_positions
from isotrain.launch.ranks import Ranks
from isotrain.launch.signals import (
    STOP_SIGNALS,
    catching_signals,
    request_stop,
    share_stop_flag,
    stop_requested,
)
from isotrain.launch.supervisor import Child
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
    fork = fork and not os.environ.get("ISOTRAIN_SPAWN")  # to rehearse a GPU's start on a CPU
    if fork:
        _end_openmp_threads()
        import_quickly(DYNAMO)  # every optimizer does: pay for it once
        gc.freeze()  # or each worker's collector would copy every page that the imports filled
    share_stop_flag(stop := multiprocessing.RawValue(ctypes.c_int, 0))
    progress = [multiprocessing.RawValue(ctypes.c_long, 0) for _ in range(size)]
    workers: list[Child] = []
    with tempfile.TemporaryDirectory() as folder, catching_signals():
        try:
            for rank in range(size):
                place = (rank, size, device, timeout, Path(folder))
                work = functools.partial(_work, function, stop, progress[rank], *place)
                method: Any = "fork" if fork else "spawn"
                # All are ended together: one that left first could cut off a peer's last message.
                workers.append(Child(work, f"Rank {rank}", method, prompts=rank == 0, stays=True))
            return _Watch(workers, progress, timeout, Path(folder)).until_done(grace_period)
        finally:
            supervisor.kill(workers)
            console.restore_cursor()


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


class _Watch:
    def __init__(
        self, workers: list[Child], progress: list[Any], timeout: float, folder: Path
    ) -> None:
        self.workers, self.timeout, self.folder = workers, timeout, folder
        self.clocks = [watchdog.Clock(counter, timeout, len(workers)) for counter in progress]
        self.kills_before = kills_for_memory()

    def until_done(self, grace_period: float | None) -> Any:
        running, failed = list(self.workers), []
        deadline = math.inf
        while running and time.monotonic() < deadline:
            for worker in supervisor.wait(running, timeout=0.1):
                running.remove(worker)
                if isinstance(worker.failure, Died) and stop_requested():
                    raise Interrupted(stop_requested())  # it was importing, and had no handler yet
                if worker.failure:
                    failed.append(worker)
                    # Long enough for rank 0 to notice, and to close its logs.
                    deadline = min(deadline, time.monotonic() + 2)
            if not failed and (silent := [worker for worker in running if self._is_stuck(worker)]):
                raise self._stuck(silent)
            if stop_requested() and deadline == math.inf:
                if grace_period is None:
                    raise Interrupted(stop_requested())
                console.log.info(
                    "Stopping after this update. Ctrl-C stops at once, without saving."
                )
                deadline = time.monotonic() + grace_period
        if failed:
            raise self._cause(failed, running)
        if running:
            console.log.warning(f"checkpoint.grace_period={grace_period} s passed with no save.")
            raise Interrupted(stop_requested())
        return self.workers[0].result()

    def _is_stuck(self, worker: Child) -> bool:
        clock = self.clocks[self.workers.index(worker)]
        return clock.has_run_out(frozen=watchdog.is_frozen(worker.process.pid))

    def _stuck(self, workers: list[Child]) -> Stuck:
        reports = [
            watchdog.report(rank, worker.process.pid, self.folder / f"{rank}.stack", self.timeout)
            for rank, worker in enumerate(self.workers)
            if worker in workers
        ]
        return Stuck("\n".join(reports))

    def _cause(self, failed: list[Child], running: list[Child]) -> Exception:
        """The first failure that is a rank's own. The others only say that a peer has gone."""
        first: Any = min(
            failed, key=lambda w: (isinstance(w.failure, LostPeer), w.failed_at)
        ).failure
        if isinstance(first, LostPeer) and running:  # those that were waited for still run
            return self._stuck(running)
        killed = isinstance(first, Died) and "killed" in str(first).lower()
        if killed and kills_for_memory() > self.kills_before:
            return OutOfMemory(f"The host ran out of memory. {first}\n{memory_advice()}")
        return first


def _work(
    function: Callable[[Ranks], Any],
    stop: Any,
    progress: Any,
    rank: int,
    size: int,
    device: str,
    timeout: float,
    folder: Path,
) -> Any:
    share_stop_flag(stop)
    watchdog.share_progress(progress)
    watchdog.dump_stacks_to(folder / f"{rank}.stack")
    for number in STOP_SIGNALS:  # the terminal tells the parent of a Ctrl-C too
        signal.signal(number, signal.SIG_IGN if number == signal.SIGINT else request_stop)
    unshare_file_positions()
    try:
        if size > 1:
            os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
            os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(size)
            os.environ |= LOOPBACK
        threads = os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores() // size)))
        torch.set_num_threads(int(threads.partition(",")[0]))
        console.setup(speaks=rank == 0)
        if rank:
            debugger.ignore_breakpoints()
        rendezvous = f"file://{folder}/rendezvous"
        if device == "cuda":  # on a CPU Accelerate adds these, and torch refuses them twice
            rendezvous += f"?rank={rank}&world_size={size}"
        result = function(Ranks(device, timeout, rendezvous))
        return result if rank == 0 else None
    except BaseException as error:
        raise failure_of(error, rank if size > 1 else None) from None
