"""Sharpness-aware minimisation: isotrain train --config-dir conf experiment=sam"""

import isotrain


def train(trainer: isotrain.Trainer) -> None:
    for _step, batch in trainer.batches():
        metrics = trainer.backward(batch)
        scale = trainer.config.project.rho / (trainer.grad_norm() + 1e-12)
        with trainer.shards() as shards:  # climb to the worst point nearby
            weights = {shard.name: shard.weight.clone() for shard in shards}
            for shard in shards:
                shard.weight.add_(shard.grad * scale)
        trainer.zero_grad()
        metrics["sharpness"] = trainer.backward(batch)["loss"] - metrics["loss"]
        with trainer.shards() as shards:  # come back, and step with the gradient from there
            for shard in shards:
                shard.weight.copy_(weights[shard.name])
        trainer.step()
        trainer.report(metrics)
