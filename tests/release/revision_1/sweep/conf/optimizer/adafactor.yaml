# Keeps one number for each row and column of a matrix: almost no state.
_target_: torch.optim.Adafactor
lr: 0.05           # the peak step, relative to a tensor's size; capped at 1 / sqrt(update)
weight_decay: 0.0  # decoupled; biases and norms get none
beta2_decay: -0.8  # the average of the squared gradient moves by update ** beta2_decay
d: 1.0             # a tensor's update is clipped to this RMS
