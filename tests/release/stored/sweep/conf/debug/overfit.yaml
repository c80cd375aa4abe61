# @package _global_
# A sound model and optimizer drive the loss on one batch to nearly zero.
trainer:
  overfit: true  # the first batch, with the same augmentation and dropout, in every update
logger:
  backend: none  # keeps wandb off
