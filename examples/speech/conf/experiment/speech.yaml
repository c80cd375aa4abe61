# @package _global_
defaults:
  - override /model: speech
  - override /data: speech

trainer:
  epochs: 4
  micro_batch_size: 16  # only memory
  eval_every: 50
