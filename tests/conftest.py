import os

import pytest

# Set before anything imports these libraries, so that no test reaches the network.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB__DISABLE_STATS="true",
    WANDB__DISABLE_META="true",
    WANDB__DISABLE_MACHINE_INFO="true",
    HF_HUB_OFFLINE="1",
)
# Tiny models gain nothing from threads, and on a busy machine they lose tenfold.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ISOTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
