# Other arguments of wandb.init pass through, such as +logger.config_exclude_keys=[cluster].
backend: wandb  # online if you have a key, else offline; metrics.jsonl is written either way
project: ${oc.env:WANDB_PROJECT,isotrain}  # the variable, if it is set
entity: null  # the user or team; null: WANDB_ENTITY, or your default
name: null  # null: WANDB_NAME, or the run_dir that you named, or the overrides
group: null  # null: WANDB_RUN_GROUP, or the sweep's name if the run is part of one
tags: []  # such as [baseline,small]; empty: WANDB_TAGS
id: null  # of a new run; null: WANDB_RUN_ID, or a random one
job_type: null  # such as pretrain
notes: null
artifacts: false  # upload the best and the final weights
