# AdamW for LoRA, whose adapters start at zero and take a higher rate than the weights would.
defaults:
  - adamw
  - _self_

lr: 5.0e-4
weight_decay: 0.0
