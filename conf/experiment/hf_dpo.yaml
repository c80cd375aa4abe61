# @package _global_
# Teaches a pretrained language model to prefer chosen answers to rejected ones.
# For your own: model.name=NAME_OR_FOLDER data.path=preferences.jsonl
# After a fine-tuning run of that model, add init_from=RUN. For LoRA: model.lora.r=8 optimizer.lr=1e-5
defaults:
  - override /model: hf_dpo
  - override /data: preferences

optimizer:
  weight_decay: 0.0

trainer:
  max_steps: 100
  batch_size: 16  # the global batch, in prompts with two answers each
  micro_batch_size: 4
  eval_every: 50

checkpoint:
  every: 50
