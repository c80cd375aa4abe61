name: GPU

# Started by hand, on a runner of your own that has two GPUs and the label `gpu`.
on: workflow_dispatch

permissions:
  contents: read

jobs:
  test:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 90
    env:
      WANDB_MODE: offline
    steps:
      - uses: actions/checkout@v5
      - run: make install
      - name: Fail, and do not skip, without the GPUs
        run: .venv/bin/python -c "import torch; assert torch.cuda.device_count() >= 2"
      - run: make gpu-check
      - run: make test
      - run: make bench
      - uses: actions/upload-artifact@v5
        with:
          name: benchmark
          path: docs/
