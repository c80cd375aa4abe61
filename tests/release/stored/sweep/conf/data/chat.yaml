# Conversations, through the tokenizer's chat template. Only the assistant's turns count.
_target_: isotrain.data.chat.chat
path: null  # a file, folder, glob or list of JSONL, JSON, CSV or Parquet; null: built-in numbers to spell
val_path: null  # separate validation data; replaces val_fraction
test_path: null  # data for `eval --split test` and `predict`; training never reads it
val_fraction: 0.1  # the share of the conversations that is held out
folds: null  # cross-validation: the number of parts; replaces val_fraction
fold: 0  # the part that is held out, from 0
seq_len: 512  # the most tokens in a sample; longer ones are cut, with a warning
tokenizer: ${oc.select:model.name,bytes}  # bytes, characters, or a Hugging Face name or folder
messages_column: messages  # the field that lists the turns, each with a role and a content
pack: false  # join samples into rows of seq_len tokens; batch sizes then count rows
encoding: null  # such as cp1250 or gbk; null: UTF-8, UTF-16, UTF-32 or Windows-1252
delimiter: null  # one character, or tab; null: a comma, semicolon, tab or bar
