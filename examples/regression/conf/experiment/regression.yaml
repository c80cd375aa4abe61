# @package _global_
defaults:
  - override /model: mlp
  - override /data: table

trainer:
  epochs: 30  # passes over the training rows
  batch_size: 32  # rows per update
  micro_batch_size: 16  # rows per forward pass
