"""A run goes on by itself after a fault of the machine, with the unbroken run's result."""

import os
import resource
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import psutil
import pytest
import torch
import yaml

from isotrain.errors import Died, LostPeer, OutOfMemory, RunFailed, UserError
from isotrain.launch import failures
from isotrain.launch.signals import stop_requested
from tests.harness import ROOT, assert_same_curves, free_port, isotrain, summary
from tests.toys import Net, Points, toy

TWO = ["num_processes=2", "device=cpu"]
RECOMPUTES = "trainer.activation_checkpointing=true"  # which leaves only ZeRO to an exact run


def is_last_rank():
    return int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1


def sleep_for_ever():
    time.sleep(600)


class Flaky(Net):
    """The last rank does as the files in the working directory say: `kill-4` acts in update 4."""

    def on_update(self, step):
        self.step = step
        while Path(f"hold-{step}").exists():
            Path(f"held-{os.getpid()}").touch()
            if stop_requested():
                break
            time.sleep(0.05)

    def forward(self, batch):
        phase = "" if self.training else "eval"
        for file in Path().glob(f"*-{phase}{getattr(self, 'step', 0)}") if is_last_rank() else ():
            if any("/planning/" in frame.filename for frame in traceback.extract_stack()):
                break
            if not file.read_text():  # with any text in it, it acts every time
                file.unlink()
            FAULTS[file.name.partition("-")[0]]()
        return super().forward(batch)


FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "hang": sleep_for_ever,
    "memory": lambda: torch.empty(2**60, dtype=torch.uint8),
    "bug": lambda: {}["a bug of the user's"],
    "hold": lambda: None,
}


class Hungry(Net):
    """Needs 1 GiB for each sample, in a process that may grow by 1.5 GiB."""

    def on_update(self, step):
        if step == 4:
            room = psutil.Process().memory_info().vms + 3 * 2**29
            resource.setrlimit(resource.RLIMIT_AS, (room, resource.RLIM_INFINITY))

    def forward(self, batch):
        torch.empty(len(batch["x"]), 2**30, dtype=torch.uint8)
        return super().forward(batch)


class HangsInLoader(Points):
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            sleep_for_ever()
        return super().__getitem__(index)


def refuses_zero(trainer):
    if trainer.config.sharding.strategy == "zero":
        raise UserError("This loop needs ddp.")
    for _, batch in trainer.batches():
        trainer.report(trainer.update(batch))


def overrides(model="Flaky", **arguments):
    own = f"+model._target_=tests.test_recovery.{model}"
    return [own if "model._target_" in o else o for o in toy(**arguments)] + ["checkpoint.every=3"]


def train(folder, *more, faults=(), always=(), code=0, model="Flaky"):
    for name in (*faults, *always):
        (folder / name).write_text("always" * (name in always))
    return isotrain("train", *overrides(model), "run_dir=run", *more, cwd=folder, code=code)


def restarts(folder):
    return summary(folder / "run").get("restarts", [])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("unbroken"), "exact=true")
    return folder / "run"


def assert_same_bits(run, unbroken):
    assert_same_curves(run, unbroken, rel=0)
    assert summary(run)["weights_sha256"] == summary(unbroken)["weights_sha256"]


def test_killed_workers_are_replaced_and_a_checkpoint_starts_the_count_again(unbroken, tmp_path):
    train(tmp_path, *TWO, "exact=true", "max_restarts=1", faults=["kill-2", "kill-5"])
    assert [r["step"] for r in restarts(tmp_path)] == [0, 3]
    assert all("Rank 1 was killed by SIGKILL" in r["cause"] for r in restarts(tmp_path))
    assert_same_bits(tmp_path / "run", unbroken)


@pytest.mark.parametrize(
    ("fault", "limit", "count"), [("kill", 1, 1), ("memory", 0, 0), ("bug", 3, 0)]
)
def test_what_is_not_tried_again(fault, limit, count, tmp_path):
    output = train(tmp_path, *TWO, f"max_restarts={limit}", always=[f"{fault}-4"], code=1)
    assert len(restarts(tmp_path)) == count and ("Gave up" in output) == bool(count)
    assert summary(tmp_path / "run")["status"] == "failed"


def test_a_real_limit_on_memory_shrinks_the_micro_batch_and_a_resume_keeps_it(unbroken, tmp_path):
    output = train(tmp_path, "max_restarts=1", "trainer.pause_at=5", model="Hungry")
    assert "Restarting after update 3 with trainer.micro_batch_size=1" in output
    so_far = restarts(tmp_path)
    isotrain("resume", "run", cwd=tmp_path)
    assert restarts(tmp_path) == so_far and "ran out of memory" in so_far[0]["cause"]
    assert_same_curves(tmp_path / "run", unbroken)
    stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert stored["trainer"]["micro_batch_size"] == 3  # the request


@pytest.mark.slow
def test_memory_in_a_pass_and_in_evaluation_moves_an_exact_run_to_zero(unbroken, tmp_path):
    train(tmp_path, *TWO, "exact=true", RECOMPUTES, faults=["memory-2", "memory-eval6"])
    first, second = restarts(tmp_path)
    assert "sharding.strategy=zero" in first["change"] and second["step"] == 6
    assert summary(tmp_path / "run")["layout"]["trainer.micro_batch_size"] == 3
    assert_same_bits(tmp_path / "run", unbroken)


@pytest.mark.slow
def test_with_noise_the_micro_batch_stays_and_the_advice_is_plans(tmp_path):
    output = train(tmp_path, "+model.dropout=0.5", always=["memory-2"], code=1)
    assert "No leaner layout is left. A smaller trainer.micro_batch_size would be" in output
    assert "isotrain plan" in output
    assert not any("micro_batch" in restart["change"] for restart in restarts(tmp_path))


@pytest.mark.slow
def test_a_move_that_the_loop_refuses_is_taken_back(unbroken, tmp_path):
    loop = "loop=tests.test_recovery.refuses_zero"
    train(tmp_path, *TWO, "exact=true", RECOMPUTES, loop, faults=["memory-2"])
    assert summary(tmp_path / "run")["layout"]["sharding.strategy"] == "ddp"
    assert "This loop needs ddp" in restarts(tmp_path)[1]["cause"]
    assert_same_bits(tmp_path / "run", unbroken)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "layout"), [("hang", ["num_processes=3", "sharding=zero"]), ("freeze", [])]
)
def test_a_stuck_rank_is_named_with_its_stack_and_replaced(fault, layout, unbroken, tmp_path):
    output = train(
        tmp_path, *layout, "device=cpu", "exact=true", "timeout=8", faults=[f"{fault}-4"]
    )
    assert output.count(" is stuck") == 1 and f"Rank {2 if layout else 0} is stuck" in output
    assert "test_recovery.py" in output and " in forward" in output
    assert_same_bits(tmp_path / "run", unbroken)


def test_a_loader_that_hangs_ends_one_process_too(tmp_path):
    loader = ["data._target_=tests.test_recovery.HangsInLoader", "trainer.loader_workers=1"]
    output = train(tmp_path, *loader, "timeout=3", "max_restarts=0", code=1)
    assert "in sleep_for_ever" in output.partition("A loader worker's stack")[2]


@pytest.mark.slow
def test_a_trial_recovers(unbroken, tmp_path):
    (tmp_path / "memory-4").touch()
    isotrain("sweep", *overrides(), "sweep.dir=sweep", cwd=tmp_path)
    assert len(summary(tmp_path / "sweep/trial-000")["restarts"]) == 1
    assert_same_curves(tmp_path / "sweep/trial-000", unbroken)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), OutOfMemory),
        (MemoryError(), OutOfMemory),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling it"), OutOfMemory),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."), Died),
        (RuntimeError("[gloo] Connection closed by peer [127.0.0.1]:1"), LostPeer),
        (ValueError("my text says that it can't allocate memory"), RunFailed),
        (ConnectionResetError("Connection reset by peer"), RunFailed),
    ],
)
def test_what_an_error_means(error, kind):
    assert type(failures.failure_of(error, 1)) is kind


def agent(folder, port, *options):
    """A real torchrun on loopback, with no run_dir."""
    launcher = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1", *options]
    launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    if "--nnodes=1:2" in options:
        env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    command = [
        sys.executable,
        *launcher,
        ROOT / "train.py",
        *overrides(),
        "exact=true",
        "device=cpu",
    ]
    with open(folder / "agents.log", "a") as log:
        return subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)


def ends_with(process, folder, code):
    try:
        assert process.wait(400) == code, (folder / "agents.log").read_text()
    finally:
        process.kill()
    (run,) = (folder / "outputs").iterdir()
    return run


@pytest.mark.slow
def test_torchrun_restarts_on_a_leaner_layout_but_never_runs_a_bug_again(tmp_path):
    (tmp_path / "memory-2").touch()
    (tmp_path / "bug-5").touch()  # only once, so a run that tried again would finish
    process = agent(tmp_path, free_port(), "--nproc-per-node=2", "--max-restarts=2")
    facts = summary(ends_with(process, tmp_path, code=1))
    assert facts["status"] == "failed" and "a bug of the user's" in facts["error"]
    assert ["change" in restart for restart in facts["restarts"]] == [True]


@pytest.mark.slow
def test_a_run_goes_on_as_an_agent_joins_and_leaves(unbroken, tmp_path):
    def held(count):
        deadline = time.monotonic() + 300
        while len(list(tmp_path.glob("held-*"))) < count:
            assert time.monotonic() < deadline, (tmp_path / "agents.log").read_text()
            time.sleep(0.1)

    for step in (2, 4):
        (tmp_path / f"hold-{step}").touch()
    options = (free_port(), "--nnodes=1:2", "--max-restarts=1", "--rdzv-conf=last_call_timeout=2")
    agents = [agent(tmp_path, *options)]
    try:
        held(1)
        (run,) = (tmp_path / "outputs").iterdir()
        run_id = summary(run)["id"]
        agents.append(agent(tmp_path, *options))
        held(3)
        assert summary(run)["num_processes"] == 2
        agents[1].terminate()
        (tmp_path / "hold-4").unlink()
        assert ends_with(agents[0], tmp_path, code=0) == run
    finally:
        for process in agents:
            process.kill()
    assert (summary(run)["id"], summary(run)["num_processes"]) == (run_id, 1)
    assert len(summary(run)["restarts"]) == 2
    assert_same_bits(run, unbroken)


@pytest.mark.slow
def test_a_cluster_job_requeues_when_it_loses_a_rank(unbroken, tmp_path):
    pytest.importorskip("submitit")
    job = ["cluster=local", "cluster.wait=true", "exact=true", *TWO]
    train(tmp_path, *job, faults=["kill-4"])
    assert [restart["step"] for restart in restarts(tmp_path)] == [3]
    assert_same_bits(tmp_path / "run", unbroken)
