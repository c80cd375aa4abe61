# @package _global_
# Trains low-rank adapters on a frozen pretrained language model, on prompts and responses.
# For your own: model.name=NAME_OR_FOLDER data.path=pairs.jsonl
defaults:
  - override /model: hf_causal_lm
  - override /data: pairs
  - override /optimizer: adamw_lora

model:
  name: HuggingFaceTB/SmolLM2-135M  # a Hugging Face name, or a folder
  lora:
    r: 8

trainer:
  max_steps: 100
  batch_size: 16  # the global batch, in pairs
  micro_batch_size: 8  # part of the experiment if the model has dropout
  eval_every: 50

checkpoint:
  every: 50
