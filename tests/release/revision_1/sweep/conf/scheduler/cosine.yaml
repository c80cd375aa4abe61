# Warm-up, then half a cosine down to the floor.
_target_: isotrain.optim.schedules.cosine
warmup_steps: null  # in updates; null takes warmup_ratio
warmup_ratio: 0.05  # warm-up as a share of the run
min_lr_ratio: 0.1   # the floor, as a share of the peak
