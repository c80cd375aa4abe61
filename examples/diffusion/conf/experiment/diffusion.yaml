# @package _global_
defaults:
  - override /model: diffusion
  - override /data: diffusion

optimizer: {lr: 2.0e-3, weight_decay: 0}
trainer:
  max_steps: 2000
  batch_size: 256
  micro_batch_size: 128
  ema_decay: 0.99
  log_every: 100
  eval_first: true
  eval_every: 500
checkpoint: {every: 500}
