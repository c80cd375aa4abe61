"""What a data set holds, in a form that two runs can compare."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch

from isotrain.training.seeds import generators_restored, reseed

log = logging.getLogger(__name__)

FINGERPRINT_SAMPLES = 4096
FINGERPRINT_BYTES = 16 * 2**20


def content_of(dataset: Any) -> Any:
    """The length, and a hash of the samples: all of a small set, an even spread of a large one."""
    if dataset is None:
        return None
    if isinstance(dataset, Mapping):
        return {name: content_of(part) for name, part in dataset.items()}

    def read(count: int) -> Iterator[bytes]:
        with fixed_randomness():
            for index in np.linspace(0, len(dataset) - 1, min(count, len(dataset))).round():
                yield b"".join(sample_bytes(dataset[int(index)]))

    first = list(read(8))
    if first != list(read(8)):
        log.warning(
            "The data set gives different samples for the same seed, so runs will not repeat. Draw "
            "from the global generators of torch, NumPy or Python, which are seeded per sample."
        )
        return len(dataset), ""
    digest = hashlib.sha256()
    affordable = FINGERPRINT_BYTES // max(1, *map(len, first))
    for sample in read(min(FINGERPRINT_SAMPLES, max(8, affordable))):
        digest.update(sample)
    return len(dataset), digest.hexdigest()


def sample_bytes(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense()
        yield (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy().tobytes()
    elif isinstance(value, Mapping) or is_dataclass(value):
        yield from sample_bytes(
            list((value if isinstance(value, Mapping) else vars(value)).items())
        )
    elif isinstance(value, list | tuple):
        for item in value:
            yield from sample_bytes(item)
    elif isinstance(value, str | bytes | int | float):
        yield f"{value!a},".encode()
    elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != np.dtype(object):
        yield value.tobytes()  # NumPy arrays and Pillow images


@contextmanager
def fixed_randomness() -> Iterator[None]:
    with generators_restored():
        reseed("fingerprint")
        yield
