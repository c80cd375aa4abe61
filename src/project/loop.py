"""The training loop. Every rank runs it, on any layout, and a resume starts it again."""

import isotrain


def train(trainer: isotrain.Trainer) -> None:
    """A plain loop with one idea of its own: it leaves out an update whose gradient spikes."""
    spike = trainer.config.project.spike
    state = trainer.state  # saved with each checkpoint
    state.setdefault("skipped", 0)

    for _step, batch in trainer.batches():  # from where the run stopped, until it ends
        metrics = trainer.backward(batch)  # the gradient of the whole global batch
        if trainer.grad_norm() < spike:
            trainer.step()  # clips, steps and clears the gradients
        else:
            trainer.zero_grad()
            state["skipped"] += 1
        metrics["skipped"] = state["skipped"]
        trainer.report(metrics)  # moves the schedule; logs, evaluates and saves when due
