_target_: dpo.DPO
beta: 0.1  # how close the policy is held to the reference
policy:
  _target_: isotrain.models.gpt.GPT
  layers: 3
  heads: 4
  width: 96
