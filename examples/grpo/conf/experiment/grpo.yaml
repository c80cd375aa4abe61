# @package _global_
defaults:
  - override /model: grpo
  - override /data: grpo

optimizer: {lr: 1.0e-3, weight_decay: 0}
trainer:
  max_steps: 300
  batch_size: 32  # prompts
  micro_batch_size: 16
  drop_last: true
  eval_first: true
checkpoint: {monitor: val/accuracy}
