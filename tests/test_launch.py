"""Starting ranks: our own workers, multiruns, and outside launchers."""

import itertools
import math
import os
import subprocess
import sys
from collections import Counter

import psutil
import pytest
import yaml

from isotrain.config.compose import compose
from isotrain.config.overrides import as_typed, quote_paths
from isotrain.runs.resume import differences
from tests.harness import ROOT, Command, assert_same_curves, curve, free_port, isotrain, summary
from tests.toys import TINY, toy

TRAIN = ROOT / "train.py"
CPU = [*TINY, "device=cpu"]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    isotrain(TRAIN, *CPU, f"run_dir={folder}")
    return folder


def outside(launcher, *overrides, cwd):
    command = [sys.executable, "-m", *launcher.split(), TRAIN, *CPU, *overrides]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    (run,) = (cwd / "outputs").iterdir()
    return run


def test_a_short_run_with_the_defaults_writes_one_whole_folder(tmp_path, tmp_path_factory):
    new_machine = {"MPLCONFIGDIR": str(tmp_path_factory.mktemp("matplotlib"))}
    overrides = ["trainer.max_steps=5", "trainer.profile=true"]
    assert "[HYDRA]" not in isotrain(TRAIN, *overrides, cwd=tmp_path, env=new_machine)
    (outputs,) = tmp_path.iterdir()
    (run,) = outputs.iterdir()
    expected = "config.yaml metrics.jsonl checkpoints model.safetensors curves.png train.log wandb"
    assert {*expected.split(), "trace.json"} <= {path.name for path in run.iterdir()}
    facts = summary(run)
    assert (facts["status"], facts["step"], facts["optimizer"]) == ("finished", 5, "adamw")
    assert facts["val/loss"] == curve(run, "val/loss")[5]
    assert facts["command"].endswith("trainer.max_steps=5 trainer.profile=true")
    assert curve(run, "tokens_per_second")[5] == pytest.approx(
        64 * curve(run, "samples_per_second")[5]
    )
    assert yaml.safe_load((run / "config.yaml").read_text())["choices"]["sharding"] == "ddp"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
def test_a_parent_that_has_run_a_backward_pass_still_starts_workers(tmp_path):
    overrides = [*toy(), "data._target_=tests.toys.PointsAfterBackward", "num_processes=2"]
    isotrain("train", *overrides, "device=cpu", f"run_dir={tmp_path}")
    assert summary(tmp_path)["status"] == "finished"


def test_paths_work_as_typed(tmp_path):
    (tmp_path / "café, (1).txt").write_text("Paths work as typed. " * 999)
    overrides = ["data.path=~/café, (1).txt", "data.val_fraction=0.01", "run_dir=~/é's run"]
    isotrain(TRAIN, *CPU, *overrides, env={"HOME": str(tmp_path)})
    assert summary(tmp_path / "é's run")["status"] == "finished"


def test_a_printed_override_keeps_only_the_quotes_that_it_needs():
    for typed in ("model.name=owner/name", "data.path=7", "data.path='a,b'", "data.path='null'"):
        assert as_typed(quote_paths(typed)) == typed
    assert as_typed("model.fault='7'") == "model.fault='7'"


def test_what_only_looks_like_a_path_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = [*toy(drop_path=0.1, bidir="false"), "+data.path=owner/name", "run_dir=7"]
    config = compose([*overrides, "+data.cache_dir=cache"])
    assert (config.model["drop_path"], config.model["bidir"]) == (0.1, False)
    assert (config.data["path"], config.run_dir) == ("owner/name", str(tmp_path / "7"))
    (tmp_path / "cache").mkdir()
    assert differences(compose([*overrides, "+data.cache_dir=cache"]), config) == {}


@pytest.mark.slow
def test_the_default_run_learns_more_than_bigrams(tmp_path):
    """With the threads that a user gets, which start after the fork."""
    command = [sys.executable, TRAIN, "logger=none", "trainer.max_steps=60", "device=cpu"]
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    env["OMP_WAIT_POLICY"] = "passive"  # other tests share the cores
    subprocess.run([*command, f"run_dir={tmp_path}"], env=env, check=True, timeout=200)
    from isotrain.data.stories import stories

    text = stories()
    pairs, firsts = Counter(itertools.pairwise(text)), Counter(text[:-1])
    entropy = -sum(n * math.log(n / firsts[a]) for (a, _), n in pairs.items()) / pairs.total()
    assert curve(tmp_path, "val/loss")[60] < min(entropy, 0.6 * math.log(256))


@pytest.mark.slow
def test_spawned_workers_give_the_same_curve(alone, tmp_path):
    """GPUs and macOS cannot fork, and neither can a parent that has started threads."""
    script = tmp_path / "threaded.py"
    script.write_text(
        "import torch\nfrom isotrain.cli import main\n"
        "if __name__ == '__main__':\n    torch.get_num_threads = lambda: 2\n    main()\n"
    )
    layout = ["sharding=zero", "trainer.loader_workers=1", f"run_dir={tmp_path / 'run'}"]
    subprocess.run([sys.executable, script, "train", *CPU, *layout], check=True, timeout=200)
    assert_same_curves(tmp_path / "run", alone)


def test_tab_completion():
    line = {"COMP_LINE": "python train.py optimizer=ad"}
    assert "optimizer=adamw" in isotrain(TRAIN, "-sc", "query=bash", env=line).split()
    line = {"COMP_LINE": "isotrain train sharding=z"}
    assert isotrain("-sc", "query=bash", env=line).split() == ["sharding=zero"]
    assert "@hydra.main" in TRAIN.read_text()  # Hydra's bash script looks for it


def test_a_multirun_gives_each_job_a_folder_and_lists_every_failure(tmp_path):
    grid = ["sharding=ddp,zero", "model.fault=diverge,none", "num_processes=2", "device=cpu"]
    arguments = [*toy("Faulty", fault="none"), *grid, f"hydra.sweep.dir={tmp_path}"]
    output = isotrain(TRAIN, "-m", *arguments, code=1)
    statuses = [summary(tmp_path / str(job))["status"] for job in range(4)]
    assert sorted(statuses) == ["failed", "failed", "finished", "finished"]
    listed = output.partition("2 job(s) failed:")[2].strip().splitlines()
    assert [line.split()[0] for line in listed] == [
        f"#{job}" for job, status in enumerate(statuses) if status == "failed"
    ]
    assert all("The loss is nan" in line for line in listed)


def test_workers_go_when_the_parent_is_killed(tmp_path):
    layout = ["num_processes=2", "trainer.loader_workers=1", "trainer.max_steps=99999"]
    command = Command("train", *CPU, *layout, "trainer.eval_every=99999", f"run_dir={tmp_path}")
    command.until(lambda: "step 2/" in command.output)
    parent = psutil.Process(command.pid)
    children = parent.children(recursive=True)
    parent.kill()
    _, alive = psutil.wait_procs(children, timeout=3)
    alive = [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
    for process in alive:
        process.kill()
    assert len(children) >= 4
    assert not alive


@pytest.mark.slow
def test_torchrun(alone, tmp_path):
    launcher = "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
    run = outside(f"{launcher} --master-port {free_port()}", "sharding=zero", cwd=tmp_path)
    assert summary(run)["num_processes"] == 2
    assert_same_curves(run, alone)


@pytest.mark.slow
def test_accelerate_launch_on_a_cpu_gets_the_processes_that_it_asked_for(alone, tmp_path):
    run = outside("accelerate.commands.launch --cpu --num_processes 3", cwd=tmp_path)
    assert summary(run)["num_processes"] == 3
    assert_same_curves(run, alone)


@pytest.mark.parametrize(
    "setting",
    [
        "MIXED_PRECISION=bf16",
        "GRADIENT_ACCUMULATION_STEPS=7",
        "USE_FSDP=true",
        "USE_DEEPSPEED=true",
    ],
)
def test_a_launchers_conflicting_setting_is_refused(setting):
    name, value = f"ACCELERATE_{setting}".split("=")
    assert f"{name}={value} conflicts" in isotrain("train", *CPU, env={name: value}, code=1)


def test_a_launchers_agreeing_settings_change_nothing(alone, tmp_path):
    env = {"ACCELERATE_MIXED_PRECISION": "no", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}
    isotrain("train", *CPU, f"run_dir={tmp_path}", env=env)
    assert curve(tmp_path, "grad_norm") == curve(alone, "grad_norm")


def test_a_launchers_process_count_must_be_the_one_asked_for():
    output = isotrain("train", "num_processes=3", env={"RANK": "0", "WORLD_SIZE": "2"}, code=1)
    assert "num_processes=3, but the launcher was asked for 2" in output
