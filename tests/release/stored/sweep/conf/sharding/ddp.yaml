strategy: ddp  # torch's DDP: every rank holds everything
stage: null  # unused; accepted so that sweeps over strategies compose
chunk_size: null  # unused, likewise
offload: null  # unused, likewise
blocks: null  # names of the modules to recompute and compile as units; null finds them
group_size: null  # unused; accepted so that sweeps over strategies compose
overlap: false  # unused, likewise
