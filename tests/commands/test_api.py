"""`isotrain.train` and `isotrain.load`."""

import json
import os
import pty
import random
import select
import signal
import subprocess
import sys

import hydra
import numpy as np
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra
from safetensors.torch import load_file

import isotrain
from tests import harness
from tests.gate import Gate
from tests.harness import ROOT, assert_same_curves, curve, summary
from tests.toys import Net, toy


@pytest.fixture(scope="module")
def from_the_shell(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shell")
    harness.isotrain("train", *toy(), "device=cpu", "checkpoint.every=3", f"run_dir={folder}")
    return folder


def python(code, cwd, **options):
    """Run code that has no `if __name__ == "__main__"`, with threads as a user has them."""
    (cwd / "script.py").write_text(f"import sys; sys.path.append({str(ROOT)!r})\n{code}")
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    env |= {"OMP_WAIT_POLICY": "passive", "CUDA_VISIBLE_DEVICES": ""}
    options |= {"cwd": cwd, "env": env, "capture_output": True, "text": True, "timeout": 200}
    done = subprocess.run([sys.executable, *options.pop("launcher", []), "script.py"], **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def callers_state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    draws = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return handlers, dict(os.environ), GlobalHydra.instance().hydra, draws, list(sys.argv)


def test_train_gives_the_shells_curve_and_leaves_the_caller_alone(from_the_shell, tmp_path, capsys):
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.9"):
        before = callers_state()
        run = isotrain.train(*toy(), "device=cpu", "sharding=zero", f"run_dir={tmp_path}/run")
        model = isotrain.load(run.path)
        assert callers_state() == before
        assert str(hydra.version.getbase()) == "1.9"
    assert_same_curves(run.path, from_the_shell)
    assert run.summary == summary(tmp_path / "run")
    assert [row["val/loss"] for row in run.metrics if "val/loss" in row] == [
        *curve(run.path, "val/loss").values()
    ]
    assert "Finished." in capsys.readouterr().out
    assert type(model) is Net and not model.training
    torch.testing.assert_close(model.state_dict(), load_file(run.path / "model.safetensors"))


def test_load_takes_any_checkpoint(from_the_shell):
    early, last = (isotrain.load(from_the_shell, which).head.bias for which in (3, "last"))
    assert early != last == isotrain.load(str(from_the_shell), checkpoint=6).head.bias
    with pytest.raises(isotrain.UserError, match="Choose from: last, best, 3, 6"):
        isotrain.load(from_the_shell, checkpoint=5)


def test_failures_are_exceptions(tmp_path):
    with pytest.raises(isotrain.UserError, match="Did you mean 'adamw'"):
        isotrain.train("optimizer=adamww")
    with pytest.raises(isotrain.UserError, match="as a string"):
        isotrain.train(["seed=1"])
    with pytest.raises(isotrain.RunFailed, match="a bug of the user's"):
        isotrain.train(*toy("Faulty", fault="raise"), f"run_dir={tmp_path}")
    assert summary(tmp_path)["status"] == "failed"


def test_importing_the_package_and_its_api_imports_no_torch(tmp_path):
    python("import isotrain; isotrain.train; assert 'torch' not in sys.modules", tmp_path)


NOTEBOOK = """
import dataclasses, functools, threading, torch, isotrain
from tests import toys

@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor

class Points(toys.PointsAfterBackward):  # so that workers are spawned, as they are for GPUs
    def collate(self, samples):
        return Batch(**torch.utils.data.default_collate(samples))

@functools.cache
def one():
    return 1

class Mine(toys.Net):
    @functools.cached_property
    def scale(self):
        return one()

    def forward(self, batch):
        return {"loss": self.scale * super().forward(vars(batch))["loss"]}

torch.set_num_threads(2)
torch.ones(1000, 1000) @ torch.ones(1000, 1000)
mine = [*toys.toy(), "model._target_=__main__.Mine", "data._target_=__main__.Points"]
run = isotrain.train(*mine, "run_dir=one")
isotrain.train(*mine, "run_dir=two", "sharding=zero", "trainer.loader_workers=1")
assert type(isotrain.load(run)) is Mine and torch.get_num_threads() == 2

Mine.lock = threading.Lock()
try:
    isotrain.train(*mine)
except isotrain.UserError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_notebooks_classes_train_on_one_process_and_on_two(from_the_shell, tmp_path):
    assert "Mine, Points cannot be sent" in python(NOTEBOOK, tmp_path)
    assert_same_curves(tmp_path / "one", from_the_shell)
    assert_same_curves(tmp_path / "two", from_the_shell)
    assert "is not defined here" in harness.isotrain("eval", tmp_path / "one", code=1)


@pytest.mark.slow
def test_a_parent_that_has_used_threads_forks_workers_that_use_them_too(tmp_path):
    code = """
import torch
from isotrain.commands.train import run
from isotrain.config.compose import compose
torch.set_num_threads(2)
torch.ones(1000, 1000) @ torch.ones(1000, 1000)
run(compose(["trainer.max_steps=2", "data.val_fraction=0.001", "logger=none", "run_dir=run"]))
"""
    python(code, tmp_path)
    assert summary(tmp_path / "run")["status"] == "finished"


@pytest.mark.slow
def test_under_torchrun_every_rank_may_call_it_again(from_the_shell, tmp_path):
    code = """
import os, isotrain
from tests.toys import toy
for _ in range(2):
    path = isotrain.train(*toy(), "sharding=zero").path
    assert (path / "model.safetensors").exists()
"""
    launcher = "-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1"
    python(code, tmp_path, launcher=[*launcher.split(), f"--master-port={harness.free_port()}"])
    first, second = (tmp_path / "outputs").iterdir()
    assert_same_curves(first, from_the_shell)
    assert_same_curves(second, from_the_shell)


@pytest.mark.slow
def test_ctrl_c_saves_and_then_reaches_the_caller(tmp_path):
    gate = Gate(tmp_path)
    code = f"""
import os, signal, threading, time, isotrain
def interrupt():
    while not os.listdir("gate"):
        time.sleep(0.05)
    os.killpg(0, signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=interrupt, daemon=True).start()
try:
    isotrain.train(*{json.dumps(gate.overrides)}, "run_dir=run")
except KeyboardInterrupt:
    print("caught")
"""
    assert "caught" in python(code, tmp_path, start_new_session=True)
    assert (summary(tmp_path / "run")["status"], summary(tmp_path / "run")["step"]) == (
        "interrupted",
        4,
    )


def test_a_breakpoint_answers_on_rank_0_through_the_callers_input(tmp_path, monkeypatch, capsys):
    typed = iter(["p answer * 1000 + step", "continue"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed))
    run = isotrain.train(*toy("Breaks"), "device=cpu", "num_processes=2", f"run_dir={tmp_path}")
    assert capsys.readouterr().out.count("42002") == 1
    assert run.summary["status"] == "finished"


@pytest.mark.slow
def test_an_interrupt_at_the_prompt_ends_the_call(tmp_path):
    code = """
import builtins, signal, time, isotrain
from tests.toys import toy
signal.signal(signal.SIGINT, signal.default_int_handler)
builtins.input = lambda prompt: signal.raise_signal(signal.SIGINT) or time.sleep(999)
try:
    isotrain.train(*toy("Breaks"))
except KeyboardInterrupt:
    print("caught")
"""
    assert "caught" in python(code, tmp_path)


@pytest.mark.slow
def test_a_breakpoint_answers_on_a_terminal(tmp_path):
    terminal, far_end = pty.openpty()
    command = [sys.executable, ROOT / "train.py", *toy("Breaks"), f"run_dir={tmp_path}"]
    with subprocess.Popen(command, stdin=far_end, stdout=far_end, stderr=far_end) as process:
        try:
            for shown, typed in (("(Pdb)", "p answer * 1000"), ("42000", "c"), ("Finished.", "")):
                seen = b""
                while shown.encode() not in seen:
                    assert select.select([terminal], [], [], 60)[0], seen
                    seen += os.read(terminal, 2**16)
                os.write(terminal, f"{typed}\n".encode())
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(terminal)
            os.close(far_end)


def test_a_breakpoint_with_nobody_to_answer_says_so():
    assert "had no terminal" in harness.isotrain("train", *toy("Breaks"), code=1)
