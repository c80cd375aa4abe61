# @package _global_
# A small ResNet on images. For your own: data.path=FOLDER, with one subfolder for each class.
defaults:
  - override /model: resnet
  - override /data: images

trainer:
  max_steps: 300
  batch_size: 32  # the global batch, in images
