# @package _global_
# Your model, data and loop: python train.py experiment=project
defaults:
  - override /model: project
  - override /data: project
  - override /optimizer: adamw
  - override /scheduler: cosine

loop: project.loop.train  # without this line, the built-in loop runs

project:  # any keys of your own, which the loop reads from trainer.config.project
  spike: 20.0  # an update is left out if its gradient norm reaches this

trainer:
  max_steps: 300
  batch_size: 32  # the global batch, however many processes share it
  sample_tokens: 100  # each evaluation logs a text
