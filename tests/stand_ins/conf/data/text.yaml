_target_: tests.stand_ins.language.text
path: null
val_path: null
val_fraction: 0.1
seq_len: 64
tokenizer: bytes
