import os

if os.environ.get("REHEARSE_NCCL"):  # here, so that each rank's process does it too
    from tests.zero.rehearsal import as_on_gpus

    (_rehearsal := as_on_gpus()).__enter__()
