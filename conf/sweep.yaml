defaults:
  - _self_
  - sweep: null

sweep:
  overrides: []  # train.py's overrides, as on the command line, which wins key by key
  dir: null  # null: the folder under sweeps/ that this command continues, or else a new one
  metric: null  # what ranks the trials; null: checkpoint.monitor
  direction: auto  # minimize or maximize; auto goes by checkpoint.mode, or the metric's name
  rank_by: auto  # the best or the last value; auto: best, or what a stored sweep began with
  branch: null  # a run's folder: every trial is then a branch of it
  checkpoint: last  # where those branches begin: last, best or a step
  trials: null  # how many to run; null: all of a grid, or 20 of a search
  sampler: tpe  # for a search: tpe or random
  seed: 0  # for a search: fixes the points that it draws
  pruner: none  # halving: only the best third go on, at min_steps, at 3 times that, and so on
  min_steps: null  # for halving: the updates that every trial gets
  parallel: 1  # trials at a time, each on its own GPUs or cores, or as its own SLURM job
  give_up_after: 3  # stop when this many trials have failed and none has finished
  retry: false  # run failed trials again, from their checkpoints
