_target_: project.data.text
path: null  # any text file; null: generated stories
seq_len: 64  # bytes in a sample
val_fraction: 0.1  # the share at the end of the text that is held out
