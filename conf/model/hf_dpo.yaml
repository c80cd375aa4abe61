# Direct preference optimisation, for data=preferences. Its other keys are in hf_causal_lm.yaml.
defaults:
  - hf_causal_lm
  - _self_

_target_: isotrain.models.hf_dpo.DPO
_lr_: 1.0e-6  # TRL's. Adapters need more: about 1e-5.
name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hugging Face name, or a folder
beta: 0.1  # how close the model is held to the reference, which is the model as it starts
dropout: 0.0  # or the two would differ by noise
