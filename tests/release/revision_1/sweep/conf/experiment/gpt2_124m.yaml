# @package _global_
# A GPT of GPT-2's size on 10 billion tokens, for GPUs. Needs the `hf` extra for its tokenizer.
#   python train.py experiment=gpt2_124m data.path=FOLDER
defaults:
  - override /model: gpt_124m
  - override /data: text
  - override /optimizer: adamw_gpt2
  - override /scheduler: cosine
  - override /sharding: zero

precision: bf16  # autocast over fp32 parameters

data:
  path: null  # nanoGPT's train.bin and val.bin, or text; null rehearses on the built-in tales
  tokenizer: openai-community/gpt2  # also names the ids in .bin files, for sampling
  seq_len: 1024  # GPT-2's context
  val_fraction: 0.001  # 10 million tokens of 10 billion; unused if there is a val.bin

trainer:
  max_steps: 20000  # 10.5 billion tokens
  batch_size: 512  # half a million tokens per update
  micro_batch_size: 16  # meant for 24 GB or more; `isotrain plan` says what fits
  compile: true  # torch.compile each block
  eval_every: 500  # updates between evaluations

checkpoint:
  every: 500  # updates between checkpoints
