# Warm-up, then a straight line down to the floor.
_target_: isotrain.optim.schedules.linear
warmup_steps: null  # in updates; null takes warmup_ratio
warmup_ratio: 0.05  # warm-up as a share of the run
min_lr_ratio: 0.0   # the floor, as a share of the peak
