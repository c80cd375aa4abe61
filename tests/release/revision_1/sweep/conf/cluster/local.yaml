defaults:
  - slurm
  - _self_

executor: local  # rehearse cluster=slurm on this machine, with submitit's local executor
