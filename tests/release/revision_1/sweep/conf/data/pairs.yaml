# Prompts and responses, for fine-tuning. Only the response counts towards the loss.
_target_: isotrain.data.pairs.pairs
path: null  # a file, folder or glob of JSONL, JSON, CSV or Parquet; null: built-in numbers to spell
val_path: null  # separate validation data; replaces val_fraction
val_fraction: 0.1  # the share of the records that is held out
seq_len: 512  # the most tokens in a sample; longer ones are cut, with a warning
tokenizer: ${oc.select:model.name,bytes}  # bytes, characters, or a Hugging Face name or folder
prompt_column: prompt  # the field that the model reads
response_column: response  # the field that it learns to write
separator: "\n"  # put after each prompt
