# Warm-up, then the peak rate to the end.
_target_: isotrain.optim.schedules.constant
warmup_steps: null  # in updates; null takes warmup_ratio
warmup_ratio: 0.05  # warm-up as a share of the run
min_lr_ratio: 0.0   # the floor, which this schedule never falls to
