"""Say why a rank failed, and what would help."""

import bdb
import re
from collections.abc import Collection

import torch

from isotrain.errors import describe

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


def explain_failure(error: BaseException, rank: int | None) -> str:
    text = describe(error)
    where = "The run" if rank is None else f"Rank {rank}"
    if isinstance(error, bdb.BdbQuit):
        return "The debugger was quit at a breakpoint, or had no terminal to read from."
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
