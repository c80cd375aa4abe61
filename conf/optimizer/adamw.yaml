# Adam with decoupled weight decay. 8 bytes of state per parameter.
_target_: torch.optim.AdamW
lr: ${oc.select:model._lr_,3.0e-3}  # the peak rate; a pretrained model brings a gentler one
weight_decay: 0.1   # decoupled; biases and norms get none
betas: [0.9, 0.95]  # how slowly the averages of the gradient and its square move
eps: 1.0e-8         # keeps the denominator above zero
fused: true         # one kernel for the whole update, on a CPU too
