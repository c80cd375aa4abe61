# @package _global_
defaults:
  - override /model: gan
  - override /data: gan
  - override /optimizer: adam
  - override /scheduler: linear

optimizer: {lr: 2.0e-3, betas: [0.5, 0.9]}
trainer:
  max_steps: 3000
  batch_size: 128
  micro_batch_size: 128
  drop_last: true
  log_every: 100
  eval_every: 500
  phases:
    - {name: critic, match: critic, repeat: 2}
    - {name: generator, match: generator, optimizer: {lr: 1.0e-3}}
checkpoint: {monitor: val/distance, mode: min, every: 500}
