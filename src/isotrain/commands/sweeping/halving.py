"""Successive halving: all points train to a rung, and the best third go on to three times that.

Who goes on is worked out afresh each time, from the scores at the rungs and nothing else. So kills
and timing cannot change it, and a sweep that gains points ends as if it had always had them.
"""

import math
import statistics
from collections.abc import Callable

from isotrain.commands.several import REPLICATES
from isotrain.commands.sweeping.trial import Trial
from isotrain.errors import UserError

RATIO = 3


def by_point(trials: list[Trial]) -> list[list[Trial]]:
    groups: dict[frozenset, list[Trial]] = {}
    for trial in trials:
        own = (item for item in trial.point.items() if item[0].lstrip("+") not in REPLICATES)
        groups.setdefault(frozenset(own), []).append(trial)
    return list(groups.values())


def decide(
    trials: list[Trial], loss: Callable[[Trial, int], float], all_drawn: bool
) -> tuple[list[Trial], list[Trial]]:
    """The trials that have a rung to reach, and those that are out."""
    alive, rung = by_point(trials), 0
    out: list[Trial] = []
    while not all(trial.ended for group in alive for trial in group):
        behind = [trial for group in alive for trial in group if not trial.has_reached(rung)]
        if behind or not all_drawn:
            return sorted(behind, key=lambda trial: trial.number), out
        means = {g[0].number: statistics.fmean(loss(trial, rung) for trial in g) for g in alive}
        alive.sort(key=lambda group: (means[group[0].number], group[0].number))
        if not (scored := sum(map(math.isfinite, means.values()))):
            raise UserError(
                f"No setting has a score at rung {rung + 1}, so halving cannot choose. Mend what "
                "failed and add sweep.retry=true, or raise sweep.min_steps in a new sweep.dir."
            )
        kept = min(math.ceil(len(alive) / RATIO), scored)
        out += [trial for group in alive[kept:] for trial in group]
        alive, rung = alive[:kept], rung + 1
    return [], out
