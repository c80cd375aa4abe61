# @package _global_
# The quality check: characters of Tiny Shakespeare, on the budget of nanoGPT's CPU recipe.
#   python train.py experiment=shakespeare data.path=input.txt
defaults:
  - override /model: gpt
  - override /data: text
  - override /optimizer: muon
  - override /scheduler: wsd_long

model:
  layers: 4  # with this width, 804,480 parameters for 65 characters
  heads: 4  # of 32 features each
  width: 128  # features per token

data:
  path: null  # give Tiny Shakespeare (1,115,394 characters); null rehearses on the built-in tales
  tokenizer: characters  # the distinct characters of the text
  seq_len: 64  # characters in a sample
  val_fraction: 0.1  # the loss is measured on the whole last tenth

trainer:
  max_steps: 2000  # about one and a half passes
  batch_size: 12  # samples per update
  micro_batch_size: 12  # no accumulation
  eval_every: 250  # updates between evaluations

checkpoint:
  every: 250  # updates between checkpoints
