"""Say why a rank failed, whether a restart could help, and what else would."""

import bdb
import re
from collections.abc import Collection
from pathlib import Path
from traceback import walk_tb

import torch

from isotrain.errors import (
    Died,
    Fault,
    LostPeer,
    OutOfMemory,
    Refused,
    RunFailed,
    describe,
    is_refusal,
)

_REMEDIES = (
    "sharding=auto",
    "more processes",
    "a smaller trainer.micro_batch_size",
    "precision=bf16_weights",
    "optimizer=auto",
    "a smaller model or shorter samples",
)
_LOST_PEER = re.compile(
    r"Timed out \w+ \d+ ?\w+|Connection \w+ by peer|timeout caused pair closure|gloo.*Broken pipe"
)
_NO_MEMORY = re.compile(
    r".*(can't allocate memory|Cannot allocate memory|bad_alloc|(CUDA|MPS)[\w :]* out of memory"
    r"|STATUS_ALLOC_FAILED).*"
)
_DEAD_LOADER = re.compile(r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly).*")


def failure_of(error: BaseException, rank: int | None) -> RunFailed:
    """What a rank's error means for the run. `rank` is None if there is only one."""
    where = "The run" if rank is None else f"Rank {rank}"
    modules = {frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__)}
    # From Python 3.14, pdb quits by exiting.
    if isinstance(error, bdb.BdbQuit) or (isinstance(error, SystemExit) and "pdb" in modules):
        return RunFailed("The debugger was quit at a breakpoint, or had no terminal to read from.")
    if isinstance(error, Fault):  # another rank's
        return error
    if is_refusal(error):
        return Refused(str(error))
    from_library = str(error) if isinstance(error, RuntimeError | OSError) else ""
    found = _NO_MEMORY.search(from_library)
    if found or isinstance(error, torch.OutOfMemoryError | MemoryError):
        detail = found[0] if found else str(error).strip().rpartition("\n")[2]
        return OutOfMemory(
            f"{where} ran out of memory: {detail or 'MemoryError'}\n{memory_advice()}"
        )
    if found := _DEAD_LOADER.search(from_library):
        return Died(f"{where} lost a process: {found[0]}")
    found = _LOST_PEER.search(from_library)
    if found and rank is not None and isinstance(error, RuntimeError):
        return LostPeer(
            f"{where} lost contact with another rank ({found[0]}): it failed, its host is down, or "
            "it was silent for `timeout` seconds."
        )
    text = describe(error)
    return RunFailed(f"{where} failed:\n{text}" if text.startswith("Traceback") else text)


def kills_for_memory() -> int:
    """How many processes Linux has killed for lack of memory, on the host or in a cgroup."""
    counters = Path("/proc/vmstat")
    found = counters.exists() and re.search(r"^oom_kill (\d+)", counters.read_text(), re.M)
    return int(found[1]) if found else 0


def memory_advice(tried: Collection[str] = ()) -> str:
    return (
        f"What would help: {', '.join(remedy for remedy in _REMEDIES if remedy not in tried)}. "
        "`isotrain plan` with the same overrides shows what each layout needs."
    )
