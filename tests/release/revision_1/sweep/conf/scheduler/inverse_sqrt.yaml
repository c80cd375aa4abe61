# Warm-up, then 1 / sqrt(update), whatever the length of the run.
_target_: isotrain.optim.schedules.inverse_sqrt
warmup_steps: null  # in updates; null takes warmup_ratio
warmup_ratio: 0.05  # warm-up as a share of the run
min_lr_ratio: 0.0   # the floor, as a share of the peak
timescale: null     # in updates; the rate halves in three of these; null takes the warm-up
