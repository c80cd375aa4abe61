"""Accelerate saves rank 0's optimizer state dict and loads it on every rank, so it holds all."""

import io
import os
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from ..peers import Peers


def accelerate_is_saving() -> bool:
    """`save_state` runs on all ranks. Any other caller of `state_dict` may be alone."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return "save_accelerator_state" in callers


def other_shares(share: dict[str, Any], peers: Peers) -> list[dict[str, Any]]:
    """The other ranks' state dicts, on the host of each rank that Accelerate may write from."""
    writes = peers.rank == 0 or os.environ.get("LOCAL_RANK") == "0"
    shares = enumerate(every_share(share, peers))
    return [theirs for rank, theirs in shares if writes and rank != peers.rank]


def every_share(share: dict[str, Any], peers: Peers) -> Iterator[dict[str, Any]]:
    """Each rank's state dict in turn, on all ranks."""
    for source in range(peers.size):
        mine = io.BytesIO()
        if source == peers.rank:
            torch.save(share, mine)
        size = int(peers.maximum(torch.tensor([mine.tell()], device="cpu"))())
        data = mine.getbuffer() if source == peers.rank else bytearray(size)
        peers.broadcast(torch.frombuffer(data, dtype=torch.uint8), source)
        yield torch.load(io.BytesIO(data), "cpu", weights_only=False)
