# A grid: python sweep.py sweep=optimizers
overrides:  # three optimizers at their default rates, two seeds each
  - optimizer=adamw,muon,sgd
  - seed=0,1
