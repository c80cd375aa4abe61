# @package _global_
# Autograd checks each operation's gradient, and shows the line that made the first NaN.
trainer:
  detect_anomaly: true  # several times slower
logger:
  backend: none  # keeps wandb off
