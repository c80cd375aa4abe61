# The fastest layout that fits memory_limit. It also sets trainer.micro_batch_size, unless that is
# part of the experiment, and trainer.activation_checkpointing.
strategy: auto  # becomes ddp, zero or fsdp when the run starts, and is chosen anew on resume
stage: null  # chosen; accepted so that sweeps over strategies compose
chunk_size: null  # for zero, should it be chosen; null searches for it
offload: null  # chosen, like stage
blocks: null  # names of the modules to gather, recompute and compile as units; null finds them
