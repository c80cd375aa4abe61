# A pretrained text classifier, for data=labelled. Needs the hf extra.
_target_: isotrain.models.hf.Classifier
_lr_: 5.0e-5  # the default of optimizer.lr: a rate for training from scratch would wreck it
name: distilbert/distilbert-base-uncased  # a Hugging Face name, or a folder
revision: null  # a branch, tag or commit on the hub; a run records the commit that it got
pretrained: true  # false: the architecture alone, with random weights
dropout: null  # null keeps the model's rates; at 0 the micro-batch size is only layout
config: {}  # changes to its config.json, such as +model.config.seq_classif_dropout=0.3
new_tokens: []  # added to the tokenizer and the embeddings, and trained under LoRA too
quantize: null  # nf4: QLoRA, with the frozen layers in 4 bits. Needs the 8bit extra.
lora:  # low-rank adapters, in peft's words
  r: 0  # their rank; 0 trains the whole model instead
  lora_alpha: 16  # an adapter's output is scaled by lora_alpha / r
  lora_dropout: 0.0
  target_modules: all-linear  # or a list of layer names, such as [q_proj, v_proj]
  experts: false  # true: all-linear takes in a mixture's experts and routers, at a cost in memory
