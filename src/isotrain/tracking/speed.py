"""Throughput, utilisation and peak memory."""

import re
import resource
import sys
import time
from typing import Any

import torch

from isotrain.training.contract import hook

# Dense 16-bit FLOP/s from NVIDIA's data sheets, by whole words of the name. The first match wins.
_PEAKS = {
    "MIG": None,  # a slice of a GPU
    "H100 PCIe": 756e12,
    "H[12]00 NVL": 835e12,
    "H100|G?H200": 989e12,
    "GB200": 2500e12,
    "B200": 2250e12,
    "A100": 312e12,
    "L40S": 362e12,
}


def peak_memory(device: torch.device) -> int:
    """Bytes: of tensors on a GPU, of the whole process elsewhere."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def peak_flops(device: torch.device, precision: str, tf32: bool = False) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    known = (peak for words, peak in _PEAKS.items() if re.search(rf"\b({words})\b", name))
    peak = next(known, None)
    return peak if precision != "fp32" else peak / 2 if peak and tf32 else None


class Speedometer:
    """Counts time spent on updates, and not on evaluating or saving."""

    def __init__(self, model: Any, peak_flops: float | None) -> None:
        self._model, self._peak = model, peak_flops
        self._samples = self._tokens = self._seconds = 0.0
        self.restart()

    def restart(self) -> None:
        self._since = time.perf_counter()

    def count(self, samples: float, tokens: float) -> None:
        self._samples += samples
        self._tokens += tokens
        self._seconds += time.perf_counter() - self._since
        self.restart()

    def read(self) -> dict[str, float]:
        """Rates since the last reading."""
        rates = {"samples_per_second": self._samples / self._seconds}
        if self._tokens:
            rates["tokens_per_second"] = self._tokens / self._seconds
            if self._peak and (flops_per_token := hook(self._model, "flops_per_token")):
                flops = flops_per_token(round(self._tokens / self._samples))
                rates["mfu"] = rates["tokens_per_second"] * flops / self._peak
        self._samples = self._tokens = self._seconds = 0.0
        return rates
