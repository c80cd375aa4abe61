# `wsd` with a long decay, which averages away the noise of small batches.
defaults:
  - wsd
  - _self_

warmup_ratio: 0.02  # warm-up as a share of the run
decay_ratio: 0.8  # the decay, as a share of the run
