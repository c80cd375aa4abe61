# @package _global_
defaults:
  - override /model: segmentation
  - override /data: segmentation

trainer:
  max_steps: 200
  micro_batch_size: 32  # only memory
  eval_every: 50

checkpoint:
  monitor: val/miou
  mode: max
