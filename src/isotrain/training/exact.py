"""What `exact` and `tf32` ask of a process: its number of threads, and its kernels."""

import contextlib
import os
from collections.abc import Iterator

import torch

from isotrain.config import Config
from isotrain.errors import UserError


@contextlib.contextmanager
def kernels_for(config: Config, device: str) -> Iterator[None]:
    """Wraps all that a rank does."""
    if config.exact and device == "mps":
        raise UserError("exact=true cannot hold on device=mps. Use device=cpu.")
    if device == "cuda":  # torch's own default allows it in convolutions
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans for a second at each new length
    with threads(config.threads), contextlib.ExitStack() as restore:
        # One CPU thread is deterministic as it is, also in operations that torch would refuse.
        if config.exact and (device == "cuda" or config.threads != 1):
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # read when cuBLAS starts
            before = torch.are_deterministic_algorithms_enabled()
            restore.callback(torch.use_deterministic_algorithms, before)
            torch.use_deterministic_algorithms(True)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
            torch.backends.cudnn.benchmark = False
        yield


def one_thread(config: Config) -> contextlib.AbstractContextManager:
    """For work on shards. Threads would divide them at other elements on each layout."""
    return threads(1 if config.exact else None)


@contextlib.contextmanager
def threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    if count in (None, before):
        yield
        return
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
