# AdamW with PyTorch's own defaults, for experiment=torch_defaults.
_target_: torch.optim.AdamW
lr: 1.0e-3           # the learning rate
weight_decay: 0.01   # decoupled
betas: [0.9, 0.999]  # how slowly the averages of the gradient and its square move
eps: 1.0e-8          # keeps the denominator above zero
