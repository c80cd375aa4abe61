# Each key is an argument of the constructor, and can be overridden: model.layers=6
_target_: project.model.GPT
layers: 3
heads: 4
width: 96  # features per token; a multiple of heads
dropout: 0.0
