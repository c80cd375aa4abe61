_target_: segmentation.splits
size: 24  # pixels on a side
