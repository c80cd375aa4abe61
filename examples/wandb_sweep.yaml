# A sweep that wandb's server steers. From the folder that holds train.py:
#   wandb sweep examples/wandb_sweep.yaml
#   wandb agent --forward-signals SWEEP_ID
program: train.py
method: bayes
metric:
  name: val/loss
  goal: minimize
parameters:
  optimizer.lr:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 1.0e-2
  model.dropout:
    values: [0.0, 0.1]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - trainer.max_steps=200  # overrides that all runs share go here
  - ${args_no_hyphens}  # key=value, as Hydra takes them
