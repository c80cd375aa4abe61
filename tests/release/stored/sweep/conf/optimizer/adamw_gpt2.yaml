# AdamW at the rate that suits a GPT of 124M parameters and half a million tokens per update.
defaults:
  - adamw
  - _self_

lr: 6.0e-4
