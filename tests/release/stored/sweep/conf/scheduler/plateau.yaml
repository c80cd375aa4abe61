# Warm-up, then the rate is cut whenever checkpoint.monitor stops improving.
_target_: isotrain.optim.schedules.Plateau
warmup_steps: null  # in updates; null takes warmup_ratio
warmup_ratio: 0.05  # warm-up as a share of the run
min_lr_ratio: 0.0   # the floor, as a share of the peak
factor: 0.5         # what each cut multiplies the rate by
patience: 2         # evaluations without improvement that pass before a cut
threshold: 1.0e-4   # the least improvement that counts, as a share of the best value
cooldown: 0         # evaluations after a cut that do not count
