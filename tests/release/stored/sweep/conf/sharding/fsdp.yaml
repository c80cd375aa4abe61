strategy: fsdp  # torch's FSDP2: parameters, gradients and optimizer state are all sharded
stage: null  # unused; accepted so that sweeps over strategies compose
chunk_size: null  # unused, likewise
offload: null  # unused, likewise
blocks: null  # names of the modules to gather, recompute and compile as units; null finds them
group_size: null  # shard within groups of this many ranks, such as a node; null is all ranks
overlap: false  # unused; accepted so that sweeps over strategies compose
