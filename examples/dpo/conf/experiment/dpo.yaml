# @package _global_
defaults:
  - override /model: dpo
  - override /data: dpo

optimizer: {lr: 1.0e-3}
trainer:
  max_steps: 150
  micro_batch_size: 16
  eval_first: true
  eval_every: 50
