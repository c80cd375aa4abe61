# AdamW, gentle enough for all the weights of a pretrained model.
defaults:
  - adamw
  - _self_

lr: 5.0e-5          # the peak learning rate
weight_decay: 0.01  # decoupled; biases and norms get none
