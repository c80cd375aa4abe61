# Stochastic gradient descent. 4 bytes of state per parameter, or none without momentum.
_target_: torch.optim.SGD
lr: 0.2            # the peak learning rate
weight_decay: 0.0  # added to the gradient; biases and norms get none
momentum: 0.9      # 0 keeps no state
nesterov: false    # look ahead along the momentum
