# Prompts and responses, for fine-tuning. Only the response counts towards the loss.
_target_: isotrain.data.pairs.pairs
path: null  # a file, folder, glob or list of JSONL, JSON, CSV or Parquet; null: built-in numbers to spell
val_path: null  # separate validation data; replaces val_fraction
test_path: null  # data for `eval --split test` and `predict`; training never reads it
val_fraction: 0.1  # the share of the records that is held out
folds: null  # cross-validation: the number of parts; replaces val_fraction
fold: 0  # the part that is held out, from 0
split_method: stable  # stable: a record keeps its side as the data grows; shuffled: an exact share
keep_overlap: false  # true also trains on records that are in the validation or test data
seq_len: null  # the most tokens in a sample; null: what the data needs, up to the model's context
overlong: refuse  # for longer records: refuse, drop or cut
tokenizer: ${oc.select:model.name,bytes}  # bytes, characters, or a Hugging Face name or folder
prompt_column: prompt  # the field that the model reads
input_column: auto  # a field to add to the prompt; auto: `input` and `context` after an `instruction`
response_column: response  # the field that it learns to write
separator: "\n"  # put after each prompt
ignore_fields: []  # fields such as `images` or `label` to train without; otherwise they are refused
pack: false  # join samples into rows of seq_len tokens; batch sizes then count rows
encoding: null  # such as cp1250 or gbk; null: detected
delimiter: null  # one character, or tab; null: a comma, semicolon, tab or bar
