"""trainer.profile: where an update's time goes."""

import contextlib
import logging
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

log = logging.getLogger(__name__)

_SECTIONS = ("data", "forward", "backward", "step")
_profiling: list[bool] = []


@contextlib.contextmanager
def section(name: str) -> Iterator[None]:
    """Under the profiler it waits for the device, so that work counts where it was asked for."""
    if not _profiling:
        yield
        return
    with torch.profiler.record_function(name):
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


@contextlib.contextmanager
def profiling(file: Path, updates_left: int) -> Iterator[torch.profiler.profile]:
    """Three updates, after the slow first two where the run is long enough."""

    def report(profile: torch.profiler.profile) -> None:
        _profiling.clear()
        profile.export_chrome_trace(str(file))
        log.info(_describe(profile, max(1, min(3, updates_left))))

    schedule = torch.profiler.schedule(wait=0, warmup=2 * (updates_left >= 5), active=3, repeat=1)
    _profiling.append(True)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=report) as profile:
        yield profile


def _describe(profile: torch.profiler.profile, updates: int) -> str:
    """Communication runs beside the rest. It counts while any exchange is under way."""
    spans = sorted((e.time_range.start, e.time_range.end, e.name) for e in profile.events())
    times: Counter[str] = Counter()
    busy_until = dict.fromkeys((*_SECTIONS, "communication"), -math.inf)
    for start, end, name in spans:
        name = "communication" if name.startswith(("gloo:", "nccl")) else name
        if name in busy_until:
            times[name] += max(0, end - max(start, busy_until[name]))
            busy_until[name] = max(end, busy_until[name])
    total = sum(times[name] for name in _SECTIONS) or 1
    parts = [f"{n} {times[n] / updates / 1e3:.1f} ms ({times[n] / total:.0%})" for n in busy_until]
    return f"An update on rank 0: {', '.join(parts[:-1])}. Beside and within those: {parts[-1]}."
