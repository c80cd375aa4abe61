# @package _global_
# Fine-tunes every weight of a pretrained language model on prompts and responses.
# For your own: model.name=NAME_OR_FOLDER data.path=pairs.jsonl
defaults:
  - override /model: hf_causal_lm
  - override /data: pairs
  - override /optimizer: adamw_finetune

trainer:
  max_steps: 100  # length of the run, in updates
  batch_size: 16  # the global batch, in pairs
  micro_batch_size: 8  # part of the experiment if the model has dropout
  eval_every: 50  # updates between evaluations

checkpoint:
  every: 50  # updates between checkpoints
