# @package _global_
defaults:
  - override /model: contrastive
  - override /data: contrastive

trainer:
  max_steps: 150
  batch_size: 256  # each picture's rivals, so part of the experiment
  micro_batch_size: 64  # only memory
  drop_last: true
  eval_first: true
  eval_every: 50
