_target_: grpo.GRPO
group: 8  # answers drawn for each prompt
entropy: 0.2  # a bonus that keeps the policy exploring
policy:
  _target_: isotrain.models.gpt.GPT
  vocab_size: 8
  layers: 2
  heads: 4
  width: 64
