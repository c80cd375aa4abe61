# AdamW with 2 bytes of state per parameter (8 for embeddings). Needs the `8bit` extra.
_target_: isotrain.optim.eight_bit.AdamW8bit
lr: ${oc.select:model._lr_,3.0e-3}  # the peak rate; a pretrained model brings a gentler one
weight_decay: 0.1    # decoupled; biases and norms get none
betas: [0.9, 0.95]   # how slowly the averages of the gradient and its square move
eps: 1.0e-8          # keeps the denominator above zero
min_8bit_size: 4096  # smaller tensors keep 32-bit state
