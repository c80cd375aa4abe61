"""Randomness as a pure function of what it is for, so that no generator state is ever saved."""

import contextlib
import hashlib
import pickle
import random
from collections.abc import Iterator

import numpy as np
import torch


def derive(*parts: int | str) -> int:
    """A 63-bit seed that is the same in every process, unlike `hash`."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def reseed(*parts: int | str, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy and torch, and that of `device`."""
    seed = derive(*parts)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # torch.manual_seed visits every backend, which is too slow to do for each sample.
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def generator_states(device: torch.device) -> bytes:
    """They differ after any draw."""
    own = [] if device.type == "cpu" else torch.get_device_module(device).get_rng_state().tolist()
    cpu = torch.get_rng_state().numpy().tobytes()
    return pickle.dumps([random.getstate(), np.random.get_state(), cpu, own])


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    """Leave the global generators of Python, NumPy and torch's CPU as they were."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
