# @package _global_
# Runs every part once, in seconds: two small updates, each logged, evaluated and saved.
trainer:
  smoke_test: true  # caps the length, the batch and the validation set, whatever else is set
logger:
  backend: none  # keeps wandb off
