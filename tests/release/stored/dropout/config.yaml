format: 1
seed: 0
precision: fp32
init_from: null
param_groups: []
lr_scaling: none
lr_base_batch_size: null
device: cpu
num_processes: auto
memory_limit: null
timeout: 1800
run_dir: /runs/dropout
trainer:
  max_steps: 6
  epochs: null
  batch_size: 11
  batch_size_per_process: null
  clip_grad_norm: 1.0
  ema_decay: 0.8
  micro_batch_size: 8
  activation_checkpointing: false
  compile: false
  loader_workers: 0
  log_every: 1
  eval_every: 3
  profile: false
  max_tokens: null
  patience: null
  ema_warmup: false
  skip_batches: 0
  eval_samples: null
  eval_first: false
  sample_tokens: 0
  sample_prompt: '

    '
  watch_every: null
  pause_at: null
  smoke_test: false
  overfit: false
  detect_anomaly: false
  drop_last: false
  sampling: auto
  skip_samples: {}
  phases: []
checkpoint:
  every: 100
  keep: 1
  grace_period: 120
  keep_every: null
  monitor: val/loss
  mode: auto
  background: false
model:
  _target_: isotrain.models.gpt.GPT
  layers: 1
  heads: 2
  width: 8
  dropout: 0.1
  tie_embeddings: false
  min_vocab_size: 0
data:
  _target_: isotrain.data.text.text
  path: null
  val_path: null
  test_path: null
  val_fraction: 0.001
  folds: null
  fold: 0
  seq_len: 16
  stride: null
  tokenizer: characters
  column: text
  encoding: null
  delimiter: null
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.003
  weight_decay: 0.1
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  fused: true
scheduler:
  _target_: isotrain.optim.schedules.cosine
  warmup_steps: 3
  warmup_ratio: 0.4
  min_lr_ratio: 0.1
sharding:
  strategy: zero
  stage: 2
  chunk_size: auto
  offload: false
  blocks: null
  group_size: null
  overlap: false
logger:
  backend: none
  project: null
  entity: null
  name: null
  group: null
  tags: []
  id: null
  artifacts: false
choices:
  model: gpt
  data: text
  optimizer: adamw
  scheduler: cosine
  sharding: zero
  logger: none
  cluster: none
  experiment: null
  debug: null
cluster:
  executor: none
  nodes: 1
  gpus_per_node: 0
  cpus_per_task: null
  time: 60
  partition: null
  requeues: 5
  wait: false
  options: {}
exact: false
tf32: false
init_skip: []
init_rename: null
num_threads: auto
optimized_metric: val/loss
