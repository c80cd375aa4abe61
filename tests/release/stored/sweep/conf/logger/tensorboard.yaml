# Needs the `tensorboard` extra. Its keys have a name of their own, so logger=[wandb,tensorboard]
# runs both. To watch: tensorboard --logdir outputs
tensorboard:
  _target_: isotrain.tracking.tensorboard.TensorBoard
