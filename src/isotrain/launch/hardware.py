"""Which device and how many processes a run gets, with or without an outside launcher."""

import math
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

import psutil

from isotrain.config import Config
from isotrain.errors import UserError

# Ranks on one machine stay off the network.
_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
LOOPBACK = {"GLOO_SOCKET_IFNAME": _INTERFACE, "NCCL_SOCKET_IFNAME": _INTERFACE}


def configure_torch() -> None:
    """Call before torch is imported, in a process that is ours."""
    # Lets torch count GPUs without starting CUDA in a parent that only launches.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    # DDP would warn on every rank that it found no unused parameter.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")


def launcher_size() -> int | None:
    """How many ranks `torchrun` or `accelerate launch` started, if this process is one of them."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    return None


def cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    count = psutil.cpu_count(logical=False) or 1
    if sys.platform == "linux":
        count = min(count, len(os.sched_getaffinity(0)))
        quota = Path("/sys/fs/cgroup/cpu.max")
        if quota.exists() and (found := re.match(r"(\d+) (\d+)", quota.read_text())):
            count = min(count, math.ceil(int(found[1]) / int(found[2])))
    return count


def processor() -> str:
    """The CPU's model, by which libraries choose their kernels."""
    listing = Path("/proc/cpuinfo")
    found = listing.exists() and re.search(r"model name\s*: (.+)", listing.read_text())
    return found[1] if found else platform.machine()


def choose_hardware(config: Config) -> tuple[str, int]:
    """The device type and the process count, with `auto` decided."""
    import torch

    asked = None if config.num_processes == "auto" else config.num_processes
    given = launcher_size() or _accelerate_request(asked)
    if asked and given and asked != given:
        raise UserError(f"num_processes={asked}, but the launcher was asked for {given}. Drop one.")
    count, gpus, device = asked or given, torch.cuda.device_count(), config.device
    if device == "auto":
        alone = count == 1 or (count is None and config.sharding.strategy in ("ddp", "auto"))
        alone = alone and config.sharding.strategy != "fsdp" and not config.exact
        mps = alone and torch.mps.is_available()
        device = "cuda" if gpus else "mps" if mps else "cpu"
        device = "cpu" if _is_set("ACCELERATE_USE_CPU") else device
    if device == "cpu":
        return device, count or default_cpu_processes(config)
    if device == "mps":
        if not torch.mps.is_available():
            raise UserError("device=mps, but torch finds no Apple GPU. Use device=cpu.")
        if (count or 1) > 1:
            raise UserError("device=mps runs one process. Use device=cpu for several.")
        return device, 1
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if launcher_size() else count or gpus or 1
    if here > gpus:
        raise UserError(
            f"num_processes={here} on device=cuda needs {here} GPU(s), and torch sees {gpus}. "
            "Lower num_processes, or rehearse with device=cpu."
        )
    return device, count or gpus


def default_cpu_processes(config: Config) -> int:
    """Two where the strategy shards, since one process has nobody to share with."""
    return 1 if config.sharding.strategy in ("ddp", "auto") else 2


def _accelerate_request(asked: int | None) -> int | None:
    """On a CPU, `accelerate launch --num_processes N` starts one process and does not pass N on."""
    if "ACCELERATE_USE_CPU" not in os.environ or "MASTER_ADDR" not in os.environ:
        return None
    launcher = " ".join(psutil.Process(os.getppid()).cmdline())
    elsewhere = os.environ["MASTER_ADDR"] not in ("127.0.0.1", "localhost")
    if elsewhere or re.search(r"--num[_-]machines[ =](?!1\b)", launcher):
        raise UserError(
            "accelerate launch gave this process no rank, so each machine would train alone. "
            "Pass --multi_gpu and not --cpu; device=cpu still trains on CPUs."
        )
    if found := re.search(r"--num[_-]processes[ =](\d+)", launcher):
        return int(found[1])
    if asked is None:
        raise UserError("accelerate launch started only one process here. Add num_processes=N.")
    return None


def check_launcher_settings(config: Config, num_processes: int) -> None:
    """A launcher supplies ranks only. Refuse what it was told that the config contradicts."""
    size: Any = config.trainer.micro_batch_size
    micro_batches = math.ceil(config.trainer.batch_size / (8 if size == "auto" else size))
    accumulation = str(math.ceil(micro_batches / num_processes))
    fsdp = str(config.sharding.strategy == "fsdp").lower()
    compiler = "inductor" if config.trainer.compile else "no"
    for name, harmless, key in (
        ("MIXED_PRECISION", ("no", config.precision[:4]), "precision"),
        ("GRADIENT_ACCUMULATION_STEPS", ("1", "auto", accumulation), "trainer.micro_batch_size"),
        ("USE_FSDP", ("false", fsdp), "sharding=fsdp"),
        ("USE_DEEPSPEED", ("false",), "sharding=zero"),
        ("USE_MEGATRON_LM", ("false",), "sharding"),
        ("DYNAMO_BACKEND", ("no", compiler), "trainer.compile"),
    ):
        value = os.environ.get(f"ACCELERATE_{name}", harmless[0])
        if value.lower() not in harmless:
            raise UserError(
                f"The launcher's ACCELERATE_{name}={value} conflicts with the config. "
                f"Remove it from the launcher, and use {key} instead."
            )
    if _is_set("ACCELERATE_USE_CPU") and config.device not in ("auto", "cpu"):
        raise UserError(f"The launcher's --cpu conflicts with device={config.device}.")


def _is_set(name: str) -> bool:
    return os.environ.get(name, "").lower() in ("1", "true")
