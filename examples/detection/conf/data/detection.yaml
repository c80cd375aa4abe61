_target_: detection.splits
