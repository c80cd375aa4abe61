# A pretrained text classifier, for data=labelled. Needs the hf extra.
_target_: isotrain.models.hf.Classifier
name: distilbert/distilbert-base-uncased  # a Hugging Face name, or a folder
dropout: null  # null keeps the model's rates; at 0 the micro-batch size is only layout
config: {}  # changes to its config.json, such as +model.config.seq_classif_dropout=0.3
lora:  # low-rank adapters, in peft's words
  r: 0  # their rank; 0 trains the whole model instead
  lora_alpha: 16  # an adapter's output is scaled by lora_alpha / r
  lora_dropout: 0.0  # dropout on an adapter's input
  target_modules: all-linear  # or a list of layer names, such as [q_proj, v_proj]
