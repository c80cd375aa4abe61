_target_: seq2seq.Dates
tokenizer: ${model.name}
size: 1600
val_fraction: 0.04
