# Warm-up, then several half cosines that each start again from the peak.
_target_: isotrain.optim.schedules.cosine_restarts
warmup_steps: null  # in updates; null takes warmup_ratio
warmup_ratio: 0.05  # warm-up as a share of the run
min_lr_ratio: 0.1   # the floor, as a share of the peak
cycles: 3           # how many, all of one length
