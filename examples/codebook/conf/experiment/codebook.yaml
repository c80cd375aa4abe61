# @package _global_
defaults:
  - override /model: vqvae
  - override /data: images
