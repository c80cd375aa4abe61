# @package _global_
defaults:
  - override /optimizer: lbfgs
  - override /scheduler: constant

loop: lbfgs.train
scheduler: {warmup_steps: 0}
trainer:
  max_steps: 30
  clip_grad_norm: null  # the line search needs the true gradient
