"""Join the tasks of a bare `srun` into one run, by giving each the variables of torchrun."""

import os
import re

from isotrain.launch.hardware import LOOPBACK, cores

_OWN_STEPS = 0xFFFFFFF0  # from here on, a step is the batch script itself or an interactive shell


def join_tasks() -> None:
    """Call before torch is imported. It does nothing unless this is one of several tasks."""
    env = os.environ
    step = env.get("SLURM_STEP_ID", "")
    size = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS") or 1)
    # A batch script has SLURM_PROCID too, and under --pty only one task has the terminal.
    is_task = step.isdecimal() and int(step) < _OWN_STEPS and "SLURM_PTY_PORT" not in env
    if not is_task or size == 1 or "RANK" in env or "SLURM_PROCID" not in env:
        return
    per_node = _tasks_per_node(env.get("SLURM_STEP_TASKS_PER_NODE", str(size)))
    here = per_node[int(env.get("SLURM_NODEID", 0))]
    env |= {"RANK": env["SLURM_PROCID"], "WORLD_SIZE": str(size)}
    env |= {"LOCAL_RANK": env.get("SLURM_LOCALID", env["RANK"]), "LOCAL_WORLD_SIZE": str(here)}
    if len(per_node) == 1:
        env |= LOOPBACK | {"MASTER_ADDR": "127.0.0.1"}
    else:
        env.setdefault("MASTER_ADDR", first_host(env["SLURM_STEP_NODELIST"]))
    # Below the ports that the kernel hands out, and another for each job and step on a node.
    env.setdefault(
        "MASTER_PORT", str(20_000 + (int(env["SLURM_JOB_ID"]) * 37 + int(step)) % 12_000)
    )
    env.setdefault("OMP_NUM_THREADS", env.get("SLURM_CPUS_PER_TASK") or str(cores() // here or 1))
    use_own_gpu()


def use_own_gpu() -> None:
    """Under --gpus-per-task=1, each task sees its one GPU as device 0."""
    asked = " ".join(os.environ.get(f"SLURM_{n}", "") for n in ("GPUS_PER_TASK", "TRES_PER_TASK"))
    if re.search(r"^(\S+:)?1 |gpu(:[\w.-]+)?[:=]1\b(?![\w.-]*[:=])", asked):
        os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}


def first_host(nodes: str) -> str:
    """Of a list such as `gpu[07-09,12],big3`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _tasks_per_node(counts: str) -> list[int]:
    """From a list such as `4(x2),3`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
