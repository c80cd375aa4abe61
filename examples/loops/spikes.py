"""Skip an update whose gradient is a spike: isotrain train --config-dir conf experiment=spikes"""

import math

import isotrain


def train(trainer: isotrain.Trainer) -> None:
    state = trainer.state  # saved with each checkpoint
    for _step, batch in trainer.batches():
        metrics = trainer.backward(batch)
        norm, usual = trainer.grad_norm(), state.get("usual_norm", math.inf)
        if norm < trainer.config.project.spike * usual:  # false for NaN too
            trainer.step()
            if norm:  # it is 0 after an overflow in fp16
                state["usual_norm"] = norm if usual == math.inf else 0.9 * usual + 0.1 * norm
        else:
            trainer.zero_grad()
            state["skipped"] = state.get("skipped", 0) + 1
        trainer.report(metrics | {"skipped": state.get("skipped", 0)})
