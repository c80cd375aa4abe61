# A search: python sweep.py sweep=learning_rate
trials: 20  # the first 10 are drawn at random, and TPE learns from them
overrides:  # two intervals and a list
  - optimizer.lr=tag(log,interval(1e-4,1e-2))
  - optimizer.weight_decay=interval(0,0.3)
  - scheduler=cosine,wsd
