# A pretrained language model, for data=text or data=pairs. Needs the hf extra.
_target_: isotrain.models.hf.CausalLM
name: distilbert/distilgpt2  # a Hugging Face name, or a folder
dropout: null  # null keeps the model's rates; at 0 the micro-batch size is only layout
config: {}  # changes to its config.json, such as +model.config.attn_pdrop=0.0
lora:  # low-rank adapters, in peft's words
  r: 0  # their rank; 0 trains the whole model instead
  lora_alpha: 16  # an adapter's output is scaled by lora_alpha / r
  lora_dropout: 0.0  # dropout on an adapter's input
  target_modules: all-linear  # or a list of layer names, such as [q_proj, v_proj]
