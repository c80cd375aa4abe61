# A Hugging Face data set, read as the `data=` that `task` names. Needs the `datasets` extra.
_target_: isotrain.data.hf.hf
path: null  # a name on the hub, a folder from save_to_disk, or a folder that load_dataset reads
task: text  # text, pairs, chat, labelled, preferences or images
subset: null  # which of its configurations, such as sst2 for nyu-mll/glue
revision: null  # a commit or tag on the hub; null: the newest
train_split: null  # null: the split that is named like one
val_split: null  # likewise; with none, val_fraction is held out
test_split: null  # likewise
val_fraction: 0.1  # the share that is held out if there is no validation split
folds: null  # cross-validation within the training split: the number of parts
fold: 0  # the part that is held out, from 0
split_method: stable  # stable: a record keeps its side as the data grows; shuffled: an exact share
keep_overlap: false  # true: also train on records that are in the validation or test split
tokenizer: ${oc.select:model.name,bytes}  # bytes, characters, or a Hugging Face name or folder
# The task's own keys, where null is its default. Add any other with a plus: +data.flip=true.
seq_len: null  # all but images
overlong: null  # records
column: null  # text
prompt_column: null  # pairs
response_column: null  # pairs
messages_column: null  # chat
pack: null  # pairs and chat
text_column: null  # labelled
label_column: null  # labelled and images
image_column: null  # images; the default is `image`
size: null  # images
