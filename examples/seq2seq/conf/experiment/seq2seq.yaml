# @package _global_
defaults:
  - override /model: seq2seq
  - override /data: seq2seq

optimizer: {lr: 1.0e-3, weight_decay: 0}
trainer:
  max_steps: 80
  batch_size: 16
  micro_batch_size: 16
  eval_first: true
  eval_every: 40
checkpoint: {monitor: val/exact_match}
