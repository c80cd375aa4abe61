# The rate rises and falls along cosines, while momentum, if there is any, does the opposite.
_target_: isotrain.optim.schedules.OneCycle
warmup_steps: null    # in updates; null takes warmup_ratio
warmup_ratio: 0.3     # warm-up as a share of the run
min_lr_ratio: 4.0e-6  # the floor, as a share of the peak
start_lr_ratio: 0.04  # the first rate, as a share of the peak
base_momentum: 0.85   # momentum (or Adam's first beta) at the peak rate
max_momentum: 0.95    # momentum at the start and the end
