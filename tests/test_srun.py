"""A user's own batch script, and what else a cluster with GPUs asks of the launch."""

import os
from unittest import mock

import pytest
import torch

from isotrain.commands import slurm
from isotrain.config.compose import compose
from isotrain.errors import UserError
from isotrain.launch import hardware, srun
from isotrain.tracking.speed import peak_flops
from tests.harness import ROOT, Command, assert_same_curves, free_port, isotrain, summary
from tests.toys import toy

SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}
STEP = SCRIPT | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}


def tasks(*commands):
    shared = STEP | {"SLURM_STEP_TASKS_PER_NODE": "2", "MASTER_PORT": str(free_port())}
    places = [shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    running = [
        Command(ROOT / "train.py", *toy(), "device=cpu", *command, env=place)
        for command, place in zip(commands, places, strict=True)
    ]
    return [task.wait() for task in running]


def test_sruns_tasks_form_one_run(tmp_path):
    first, second = tasks(*[["sharding=zero", f"run_dir={tmp_path}/joined"]] * 2)
    assert (first.code, second.code, second.output) == (0, 0, "")
    assert summary(tmp_path / "joined")["num_processes"] == 2
    isotrain("train", *toy(), f"run_dir={tmp_path}/alone", env=SCRIPT)
    assert_same_curves(tmp_path / "joined", tmp_path / "alone")


def test_tasks_with_other_overrides_are_refused():
    first, second = tasks(["seed=0"], ["seed=1"])
    assert first.code == second.code == 1 and "env -u SLURM_PROCID" in first.output


def joined(variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        srun.join_tasks()
        return {name: value for name, value in os.environ.items() if variables.get(name) != value}


@pytest.mark.parametrize(
    "variables",
    [
        SCRIPT,
        STEP | {"SLURM_STEP_NUM_TASKS": "1"},
        STEP | {"SLURM_STEP_ID": "4294967290"},
        STEP | {"SLURM_PTY_PORT": "1"},
        STEP | {"RANK": "5", "WORLD_SIZE": "16"},
    ],
    ids=["a batch script", "one task", "salloc", "a terminal", "torchrun"],
)
def test_what_is_no_task_of_several_is_left_alone(variables):
    assert joined(variables) == {}


NODES = STEP | {"SLURM_STEP_NUM_TASKS": "11", "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}
NODES |= {"SLURM_STEP_NODELIST": "gpu-a[07-08,12],big", "SLURM_NODEID": "2"}
NODES |= {"SLURM_PROCID": "9", "SLURM_LOCALID": "1"}


def test_a_task_finds_its_place_among_nodes():
    expected = {"RANK": "9", "WORLD_SIZE": "11", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "3"}
    assert (expected | {"MASTER_ADDR": "gpu-a07"}).items() <= joined(NODES).items()


@pytest.mark.parametrize(
    ("asked", "accepted"),
    [
        ({"SLURM_GPUS_PER_TASK": "1"}, True),
        ({"SLURM_GPUS_PER_TASK": "h100:1"}, True),
        ({"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=1"}, True),
        ({"SLURM_TRES_PER_TASK": "cpu=1"}, False),
    ],
)
def test_one_gpu_for_each_task_is_enough(asked, accepted):
    config = compose(["device=cuda"])
    with (
        mock.patch.dict(os.environ, joined(NODES | asked)),
        mock.patch.object(torch.cuda, "device_count", return_value=1),
    ):
        if accepted:
            assert hardware.choose_hardware(config) == ("cuda", 11)
        else:
            with pytest.raises(UserError, match="needs 3 GPU"):
                hardware.choose_hardware(config)


def test_a_local_job_keeps_to_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-abc,5,6")
    assert slurm._gpus(compose(["cluster=local", "cluster.gpus_per_node=2"])) == "GPU-abc,5"
    with pytest.raises(UserError, match="gpus_per_node=4"):
        slurm._gpus(compose(["cluster=local", "cluster.gpus_per_node=4"]))


@pytest.mark.parametrize(
    ("name", "teraflops"),
    {
        "NVIDIA H100 80GB HBM3": 989,
        "NVIDIA H100 PCIe": 756,
        "NVIDIA H200 NVL": 835,
        "NVIDIA GH200 480GB": 989,
        "NVIDIA GB200": 2500,
        "NVIDIA A100-SXM4-40GB": 312,
        "NVIDIA A100 80GB PCIe": 312,
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb": None,
        "NVIDIA RTX A1000": None,
        "NVIDIA H20": None,
    }.items(),
)
def test_peaks_by_real_names(name, teraflops):
    with mock.patch.object(torch.cuda, "get_device_name", return_value=name):
        peaks = [peak_flops(torch.device("cuda"), *how) for how in [["bf16"], ["fp32", True]]]
        assert peak_flops(torch.device("cuda"), "fp32") is None
    assert peaks == ([teraflops * 1e12, teraflops * 5e11] if teraflops else [None, None])
