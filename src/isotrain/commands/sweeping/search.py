"""Draw the next point of a search with Optuna.

A draw is a function of the seed and of earlier trials alone. No sampler lives from one draw to the
next, so there is no state for a kill to lose.
"""

import itertools
import math
import random
from collections.abc import Sequence
from typing import Any

from isotrain.commands.sweeping.space import Point, Settings, Space

RANDOM_TRIALS = 10  # before TPE has anything to learn from


def trials_to_wait_for(settings: Settings, number: int) -> int:
    """How many trials, from the first on, must have ended before this one is drawn.

    It is the same however long each of them takes, or timing would decide the search.
    """
    if settings.sampler == "random" or number < RANDOM_TRIALS:
        return 0
    return max(0, number + 1 - settings.parallel)


def draw(
    space: Space, settings: Settings, drawn: Sequence[Point], losses: Sequence[float]
) -> Point:
    """A point that is not among `drawn`. `losses` belong to the first of those; less is better."""
    import optuna
    from optuna import distributions as kinds

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    axes: dict[str, Any] = {}
    for key in sorted(space.keys):
        if span := space.intervals.get(key):
            kind = kinds.IntDistribution if isinstance(span.low, int) else kinds.FloatDistribution
            axes[key] = kind(span.low, span.high, log=span.log)
        else:
            axes[key] = kinds.CategoricalDistribution(sorted(space.lists[key]))

    history = []
    for point, loss in zip(drawn, losses, strict=False):
        numbers = {key: type(span.low)(point[key]) for key, span in space.intervals.items()}
        params = point | numbers
        history.append(optuna.trial.create_trial(params=params, distributions=axes, value=loss))

    seeds = random.Random(f"{settings.seed} {len(drawn)}")
    for attempt in itertools.count():
        # Among whole numbers TPE may keep proposing its favourite; chance then finds a new point.
        learns = attempt < 5 and any(map(math.isfinite, losses))
        seed = seeds.getrandbits(32)
        if learns:
            study = optuna.create_study(
                sampler=optuna.samplers.TPESampler(n_startup_trials=1, seed=seed)
            )
            study.add_trials(history)
        else:
            study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
        values = study.ask(axes).params
        if (point := {key: str(values[key]) for key in space.keys}) not in drawn:
            break
    return point
