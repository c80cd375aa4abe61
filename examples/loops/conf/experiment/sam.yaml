# @package _global_
loop: sam.train
project:
  rho: 0.05  # how far the weights climb
