# Texts with one class each.
_target_: isotrain.data.labelled.labelled
path: null  # a file, folder, glob or list of JSONL, JSON, CSV or Parquet; null: built-in reviews
val_path: null  # separate validation data; replaces val_fraction
test_path: null  # data for `eval --split test` and `predict`; training never reads it
val_fraction: 0.1  # the share of the records that is held out
folds: null  # cross-validation: the number of parts; replaces val_fraction
fold: 0  # the part that is held out, from 0
split_method: stable  # stable: a record keeps its side as the data grows; shuffled: an exact share
keep_overlap: false  # true also trains on records that are in the validation or test data
seq_len: null  # the most tokens in a sample; null: what the data needs, up to the model's context
overlong: cut  # for longer texts: cut their end, drop or refuse
tokenizer: ${oc.select:model.name,bytes}  # bytes, characters, or a Hugging Face name or folder
text_column: text  # the field that holds the text
label_column: label  # the field that holds the class, as a name or a number
classes: null  # the classes in order; null: the training labels, sorted
encoding: null  # such as cp1250 or gbk; null: detected
delimiter: null  # one character, or tab; null: a comma, semicolon, tab or bar
