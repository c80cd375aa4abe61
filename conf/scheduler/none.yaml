# The optimizer's own rate throughout, with no warm-up.
_target_: isotrain.optim.schedules.constant
warmup_steps: 0    # in updates; null takes warmup_ratio
warmup_ratio: 0.0  # warm-up as a share of the run
min_lr_ratio: 0.0  # the floor, which this schedule never falls to
