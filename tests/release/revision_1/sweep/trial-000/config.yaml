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
run_dir: /runs/sweep/trial-000
trainer:
  max_steps: 6
  epochs: null
  batch_size: 11
  batch_size_per_process: null
  clip_grad_norm: 1.0
  ema_decay: null
  micro_batch_size: 3
  activation_checkpointing: false
  compile: false
  loader_workers: 0
  log_every: 1
  eval_every: 3
  profile: false
checkpoint:
  every: 100
  keep: 1
  grace_period: 120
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
  val_fraction: 0.001
  seq_len: 16
  stride: null
  tokenizer: characters
  column: text
optimizer:
  _target_: torch.optim.SGD
  lr: 0.1
  weight_decay: 0.0
  momentum: 0.9
  nesterov: false
scheduler:
  _target_: isotrain.optim.schedules.cosine
  warmup_steps: 1
  warmup_ratio: 0.05
  min_lr_ratio: 0.1
sharding:
  strategy: ddp
  stage: null
  chunk_size: null
  offload: null
  blocks: null
logger:
  backend: none
  project: null
  entity: null
  name: null
  group: sweep
  tags: []
choices:
  model: gpt
  data: text
  optimizer: sgd
  scheduler: cosine
  sharding: ddp
  logger: none
  cluster: none
  experiment: null
cluster:
  executor: none
  nodes: 1
  gpus_per_node: 0
  cpus_per_task: null
  time: 60
  partition: null
  requeues: 5
  wait: true
  options: {}
