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
  - debug: null
  - override hydra/job_logging: none

# The experiment: these keys decide the result.
seed: 0  # fixes the first weights, the sample order and every dropout mask
precision: fp32  # fp32, bf16, fp16, or bf16_weights (zero and fsdp only)
tf32: false  # true: fp32 matrix products and convolutions on CUDA may round to TF32
exact: false  # true: the same bits on every process count and stage; see docs/promise.md
loop: isotrain.trainer.train  # the function that every rank runs; see docs/loops.md
project: {}  # keys of your own, which a loop reads as trainer.config.project.NAME
init_from: null  # a run or a safetensors file whose weights start this experiment
init_skip: []  # name patterns that init_from leaves fresh, such as [head]
init_rename: null  # its old prefixes to new ones, such as {encoder: backbone}
param_groups: []  # rates, decay and freezing by name pattern; see docs/optimizers.md
lr_scaling: none  # none, linear or sqrt: scale the rates by batch_size / lr_base_batch_size
lr_base_batch_size: null  # the global batch that optimizer.lr was tuned for

# The layout: these keys buy speed and memory, and may change on resume.
device: auto  # auto, cpu, cuda or mps
num_processes: auto  # auto: one per GPU; on a CPU, 2 for zero and fsdp, else 1
num_threads: auto  # per process; auto shares out the cores, and is 1 with `exact`, which fixes it
memory_limit: null  # per rank, such as 80GiB, for `plan` and `auto`; null: what is free
timeout: 1800  # seconds that a rank waits for the others before it gives up
max_restarts: 3  # restarts in a row with no new checkpoint, before a run gives up; 0: no recovery
run_dir: null  # null: a fresh folder under outputs/; an unfinished run is continued

optimized_metric: val/loss  # what a job returns to Hydra's sweeper plugins

trainer:
  # The experiment.
  max_steps: 300  # length of the run, in updates
  epochs: null  # length in passes over the data; replaces max_steps
  max_tokens: null  # length in tokens, for samples of one length; replaces max_steps
  patience: null  # stop after this many evaluations without a new best
  batch_size: 32  # the global batch, in samples
  batch_size_per_process: null  # replaces batch_size, and ties the experiment to the layout
  drop_last: false  # leave out the short batch at an epoch's end
  sampling: auto  # uniform, balanced, or weighted (by the data set's `weights`, which auto asks about)
  sort_by_length: true  # samples of similar length share a micro-batch; only layout if there is no noise
  clip_grad_norm: 1.0  # largest global gradient norm; null: no clipping
  kinds_by_shape: false  # true: biases and norms with several axes count as matrices, and decay
  ema_decay: null  # such as 0.999: evaluate and export a moving average of the weights
  ema_warmup: true  # start that decay low, so that the average forgets the first weights
  phases: []  # several optimizer steps in an update, as in a GAN; see docs/research.md
  skip_batches: 0  # how far the data is ahead of the update count; `isotrain branch` sets it
  skip_samples: {}  # likewise for each source of a mixture
  # The layout.
  micro_batch_size: auto  # samples per forward pass; auto: 8, or the whole batch with batch statistics
  activation_checkpointing: false  # recompute each block in the backward pass
  compile: false  # torch.compile each block
  loader_workers: 0  # processes per rank that load batches ahead
  # Reporting.
  log_every: 10  # updates between training rows; the last update is always logged
  eval_every: 100  # updates between evaluations; the last update is always evaluated
  eval_every_epochs: null  # passes over the data between evaluations; replaces eval_every
  eval_first: false  # evaluate before the first update too
  eval_samples: null  # a cap on each validation set, met by an even spread of its samples
  sample_tokens: 0  # generate this many tokens at each evaluation, if the model has `logits`
  sample_prompt: "\n"  # the text that they continue
  watch_every: null  # updates between rows with each parameter's gradient and weight norm
  profile: false  # write trace.json, a profile of a few updates
  pause_at: null  # evaluate, save and stop after this update; the schedule keeps its full length
  # What debug=smoke, overfit and anomaly set.
  smoke_test: false  # cut the run down to two small updates
  overfit: false  # give every update the first batch
  detect_anomaly: false  # autograd shows which line made a gradient NaN

checkpoint:
  every: 100  # updates between checkpoints; the last update is always saved
  every_minutes: 30  # also save when this long has passed since the last checkpoint; null: never
  keep: 2  # how many recent checkpoints stay, besides the best
  keep_every: null  # updates between milestones, which are never removed
  monitor: val/loss  # the metric that decides the best, trainer.patience and scheduler=plateau
  mode: auto  # min or max; auto knows the usual names, and otherwise asks
  background: false  # train on while a copy in host memory is written
  mirror: null  # an fsspec URL that holds a copy of the run, such as s3://bucket/runs/a
  grace_period: 120  # seconds to finish the update and save after a signal

hydra:
  output_subdir: null  # the run folder has its own config.yaml
  run:
    dir: .  # exists already, so Hydra makes no second folder
  sweep:
    dir: multirun/${now:%Y-%m-%d_%H-%M-%S_%f}  # holds one run folder per job of -m
  help:
    app_name: isotrain  # heads --help
