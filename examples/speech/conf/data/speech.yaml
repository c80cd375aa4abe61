_target_: speech.splits
frames: 2400  # in a global batch, padding included
