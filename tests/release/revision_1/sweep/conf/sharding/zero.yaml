strategy: zero  # isotrain's ZeRO: each rank keeps and steps only its share
stage: 2  # 1 shards optimizer state, 2 gradients too, 3 parameters too
chunk_size: auto  # bytes exchanged at a time, such as 16MiB; auto searches for it
offload: false  # keep optimizer state in host memory and step there
blocks: null  # names of the modules to gather, recompute and compile as units; null finds them
