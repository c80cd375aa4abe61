# @package _global_
defaults:
  - override /model: detection
  - override /data: detection

trainer:
  max_steps: 600
  micro_batch_size: 32  # only memory
  eval_every: 200

checkpoint:
  monitor: val/map
  mode: max
