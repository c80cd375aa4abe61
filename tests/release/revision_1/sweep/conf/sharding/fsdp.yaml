strategy: fsdp  # torch's FSDP2: parameters, gradients and optimizer state are all sharded
stage: null  # unused; accepted so that sweeps over strategies compose
chunk_size: null  # unused, likewise
offload: null  # unused, likewise
blocks: null  # names of the modules to gather, recompute and compile as units; null finds them
