# Language modelling on running text.
_target_: isotrain.data.text.text
path: null  # a file, folder, glob or list of text, JSONL, CSV or Parquet, or nanoGPT's .bin; null: built-in stories
val_path: null  # separate validation data; replaces val_fraction
test_path: null  # data for `eval --split test` and `predict`; training never reads it
val_fraction: 0.1  # the share at the end of the text that is held out
folds: null  # cross-validation: the number of parts; replaces val_fraction
fold: 0  # the part that is held out, from 0
keep_overlap: false  # true also trains on files that are in the validation or test data
seq_len: 64  # tokens in a sample
stride: null  # tokens between the starts of training samples; null: seq_len, so that none overlap
tokenizer: ${oc.select:model.name,bytes}  # bytes, characters, or a Hugging Face name or folder
column: text  # the field that holds the text in JSONL, CSV and Parquet
encoding: null  # such as cp1250 or gbk; null: detected
delimiter: null  # one character, or tab; null: a comma, semicolon, tab or bar
