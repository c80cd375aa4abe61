# Texts with one class each.
_target_: isotrain.data.labelled.labelled
path: null  # a file, folder or glob of JSONL, JSON, CSV or Parquet; null: built-in reviews
val_path: null  # separate validation data; replaces val_fraction
val_fraction: 0.1  # the share of the records that is held out
seq_len: 128  # the most tokens in a sample; longer ones are cut, with a warning
tokenizer: ${oc.select:model.name,bytes}  # bytes, characters, or a Hugging Face name or folder
text_column: text  # the field that holds the text
label_column: label  # the field that holds the class, as a name or a number
