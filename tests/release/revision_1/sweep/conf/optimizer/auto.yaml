# The first optimizer that fits memory_limit, with its own defaults. This changes the experiment.
candidates: [adamw, adamw_8bit, adafactor, sgd]  # options of this group; 8-bit only if installed
