defaults:
  - _self_
  - model: gpt
  - data: text
  - optimizer: adamw
  - scheduler: cosine
  - sharding: ddp
  - logger: wandb
  - cluster: none
  - experiment: null
  - override hydra/job_logging: none

# The experiment: these keys decide the result.
seed: 0  # fixes the first weights, the sample order and every dropout mask
precision: fp32  # fp32, bf16, fp16, or bf16_weights (zero and fsdp only)
init_from: null  # a run or a safetensors file whose weights start this experiment
param_groups: []  # rates, decay and freezing by name pattern; see docs/optimizers.md
lr_scaling: none  # none, linear or sqrt: scale the rates by batch_size / lr_base_batch_size
lr_base_batch_size: null  # the global batch that optimizer.lr was tuned for

# The layout: these keys buy speed and memory, and may change on resume.
device: auto  # auto, cpu, cuda or mps
num_processes: auto  # auto: one per GPU; on a CPU, 2 for zero and fsdp, else 1
memory_limit: null  # per rank, such as 80GiB, for `plan` and `auto`; null: what is free
timeout: 1800  # seconds that a rank waits for the others before it gives up
run_dir: null  # null: a fresh folder under outputs/; an unfinished run is continued

trainer:
  # The experiment.
  max_steps: 300  # length of the run, in updates
  epochs: null  # length in passes over the data; replaces max_steps
  batch_size: 32  # the global batch, in samples
  batch_size_per_process: null  # replaces batch_size, and ties the experiment to the layout
  clip_grad_norm: 1.0  # largest global gradient norm; null: no clipping
  ema_decay: null  # such as 0.999: evaluate and export a moving average of the weights
  # The layout.
  micro_batch_size: 8  # samples per forward pass; accumulation follows
  activation_checkpointing: false  # recompute each block in the backward pass
  compile: false  # torch.compile each block
  loader_workers: 0  # processes per rank that load batches ahead
  # Reporting.
  log_every: 10  # updates between training rows; the last update is always logged
  eval_every: 100  # updates between evaluations; the last update is always evaluated
  profile: false  # write trace.json, a profile of a few updates

checkpoint:
  every: 100  # updates between checkpoints; the last update is always saved
  keep: 2  # how many recent checkpoints stay, besides the best
  grace_period: 120  # seconds to finish the update and save after a signal

hydra:
  output_subdir: null  # the run folder has its own config.yaml
  run:
    dir: .  # exists already, so Hydra makes no second folder
  sweep:
    dir: multirun/${now:%Y-%m-%d_%H-%M-%S_%f}  # holds one run folder per job of -m
  help:
    app_name: isotrain  # heads --help
