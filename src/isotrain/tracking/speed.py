"""Throughput, utilisation and peak memory."""

import resource
import sys
import time
from typing import Any

import torch

from isotrain.training.contract import hook

# Dense 16-bit FLOP/s from NVIDIA's data sheets, by a part of the device's name. First match wins.
_PEAKS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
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


def peak_flops(device: torch.device, precision: str) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    known = (peak for part, peak in _PEAKS.items() if part in name and precision != "fp32")
    return next(known, None)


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
