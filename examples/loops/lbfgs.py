"""L-BFGS, which needs sharding=ddp: isotrain train --config-dir conf experiment=lbfgs"""

import functools

import isotrain


def train(trainer: isotrain.Trainer) -> None:
    for _step, batch in trainer.batches():
        # The optimizer calls this several times, and each time the batch gets the same noise.
        closure = functools.partial(trainer.backward, batch)
        trainer.report(trainer.step(closure))
