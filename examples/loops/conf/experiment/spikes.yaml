# @package _global_
loop: spikes.train
project:
  spike: 2.0  # skip a gradient whose norm is this many times the usual one
