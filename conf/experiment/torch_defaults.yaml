# @package _global_
# PyTorch's own defaults, so that a ported loop gives its old result. See docs/lightning.md.
defaults:
  - override /optimizer: adamw_torch
  - override /scheduler: none

param_groups:
  - {match: "*", kind: hidden}  # one group, so biases and norms decay too

trainer:
  clip_grad_norm: null
