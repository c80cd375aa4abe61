# Warm-up, then a power of the share of the run that is left.
_target_: isotrain.optim.schedules.polynomial
warmup_steps: null  # in updates; null takes warmup_ratio
warmup_ratio: 0.05  # warm-up as a share of the run
min_lr_ratio: 0.0   # the floor, as a share of the peak
power: 2.0          # 1 is linear; more falls sooner
