_target_: torch.optim.LBFGS
lr: 1.0
max_iter: 4
history_size: 10
line_search_fn: strong_wolfe
