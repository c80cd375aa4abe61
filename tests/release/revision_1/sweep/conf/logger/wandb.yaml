backend: wandb  # online if you have a key, else offline; metrics.jsonl is written either way
project: isotrain  # the wandb project
entity: null  # the user or team; null: your default
name: null  # null: the run folder's name
group: null  # null: the sweep's name, if the run is part of one
tags: []  # such as [baseline,small]
