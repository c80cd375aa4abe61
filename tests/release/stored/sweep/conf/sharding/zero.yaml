strategy: zero  # isotrain's ZeRO: each rank keeps and steps only its share
stage: 2  # 1 shards optimizer state, 2 gradients too, 3 parameters too
chunk_size: auto  # bytes exchanged at a time, such as 16MiB; auto searches for it
offload: false  # keep optimizer state in host memory and step there
blocks: null  # names of the modules to gather, recompute and compile as units; null finds them
group_size: null  # shard within groups of this many ranks, such as a node; null is all ranks
overlap: false  # gather the stepped weights while the next forward pass begins
