"""How much memory a rank may use."""

import ctypes
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import psutil
import torch

from isotrain.errors import UserError
from isotrain.runs.job import Job
from isotrain.zero import parse_size

INTERPRETER = 2**28  # what a worker adds before its first tensor
USABLE = 0.9  # allocators fragment, and NCCL has buffers of its own
_ASK_GPUS = "import torch; print(min(torch.cuda.mem_get_info(i)[0] for i in range({})))"
# For each version of control groups: the folder, the limit, the usage, and the cache that yields.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def rank_limit(job: Job) -> int:
    if job.config.memory_limit is not None:
        return parse_size(job.config.memory_limit)
    if job.device == "cpu":
        return host_limit(job)
    if job.device == "mps":
        return min(host_limit(job), torch.mps.recommended_max_memory())
    # In a process of its own, or this one would keep a context on every GPU.
    code = _ASK_GPUS.format(min(_ranks_here(job), torch.cuda.device_count()))
    answer = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if answer.returncode:
        raise UserError("No GPU here tells how much memory is free. Set memory_limit=80GiB, say.")
    return int(USABLE * int(answer.stdout.split()[-1]))


def host_limit(job: Job) -> int:
    """One rank's share of the free host memory."""
    free = min([psutil.virtual_memory().available, *container_room()])
    return max(int(USABLE * free / _ranks_here(job)) - INTERPRETER, 0)


def container_room(root: Path = Path("/")) -> list[int]:
    """What is left under each control group's limit, such as Docker's or SLURM's."""
    listing, rooms = root / "proc/self/cgroup", []
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit, usage, cache = _CGROUPS[controller]
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / mount / group.relative_to("/")
            if (folder / limit).exists() and (
                most := (folder / limit).read_text().strip()
            ) != "max":
                spare = re.search(rf"^{cache} (\d+)", (folder / "memory.stat").read_text(), re.M)
                used = int((folder / usage).read_text()) - (int(spare[1]) if spare else 0)
                rooms.append(int(most) - used)
    return rooms


def return_freed_memory() -> None:
    """glibc keeps what tensors free, which is faster but can take three times the room."""
    if platform.libc_ver()[0] == "glibc":
        threshold = os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**17))  # spawned workers
        ctypes.CDLL(None).mallopt(-3, int(threshold))  # forked ones; -3 is M_MMAP_THRESHOLD


def _ranks_here(job: Job) -> int:
    if job.device == "cuda":
        return min(job.num_processes, torch.cuda.device_count() or 8)
    return int(os.environ.get("LOCAL_WORLD_SIZE", job.num_processes))
