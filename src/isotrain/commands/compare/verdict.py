"""Is a gain real? A difference of means with its 95% interval, and where two curves part."""

import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from isotrain.commands.compare.run import Run

ROUNDING = 1e-4  # a relative difference beyond this is more than another order of adding


class Difference(NamedTuple):
    mean: float
    low: float | None = None
    high: float | None = None
    pairs: int = 0

    @property
    def is_clear(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high

    def __str__(self) -> str:
        if self.low is None:
            return f"{self.mean:+.4g}. With only one run there is no interval: add seeds."
        how = f"paired over {self.pairs} runs" if self.pairs else "unpaired, as the seeds differ"
        verdict = "excludes zero" if self.is_clear else "includes zero, so this may be chance"
        interval = f"[{self.low:+.4g}, {self.high:+.4g}]"
        return f"{self.mean:+.4g}, 95% interval {interval}, {how}. It {verdict}."


def difference(ours: Mapping[Any, float], base: Mapping[Any, float]) -> Difference:
    """Of values by seed and fold: Student's paired interval, or Welch's with under two pairs."""
    paired = [ours[key] - base[key] for key in ours if key in base]
    mean = statistics.fmean(paired or ours.values()) - (
        0 if paired else statistics.fmean(base.values())
    )
    if min(len(ours), len(base)) < 2:
        return Difference(mean)

    from scipy import stats

    if len(paired) >= 2:
        if len(set(paired)) == 1:  # no spread, which scipy would divide by
            return Difference(mean, mean, mean, len(paired))
        low, high = stats.ttest_1samp(paired, 0).confidence_interval(0.95)
        return Difference(mean, float(low), float(high), len(paired))
    mean = statistics.fmean(ours.values()) - statistics.fmean(base.values())
    if len(set(ours.values())) == len(set(base.values())) == 1:
        return Difference(mean, mean, mean)
    test = stats.ttest_ind(list(ours.values()), list(base.values()), equal_var=False)
    return Difference(mean, *map(float, test.confidence_interval(0.95)))  # type: ignore[arg-type]


def parting(run: Run, other: Run) -> str:
    """Over the updates that both have logged."""
    gaps: dict[float, float] = {}
    for metric in ("train/loss", "val/loss"):
        ours, theirs = run.curve(metric), other.curve(metric)
        for step in ours.keys() & theirs.keys():
            gap = abs(ours[step] - theirs[step]) / (max(abs(ours[step]), abs(theirs[step])) or 1)
            gaps[step] = max(gap, gaps.get(step, 0))
    if not gaps:
        return "they have logged no update in common."
    differ, part = (min((s for s in gaps if gaps[s] > x), default=math.inf) for x in (0, ROUNDING))
    if differ == math.inf:
        return f"the curves are the same, bit for bit, up to update {max(gaps)}."
    if part == math.inf:
        return f"the curves agree within {max(gaps.values()):.0e}, up to update {max(gaps)}."
    earlier = f" Their last digits differ from update {differ}." if differ < part else ""
    return f"the curves part at update {part}.{earlier}"
