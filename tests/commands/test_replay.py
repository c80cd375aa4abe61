"""`isotrain replay`."""

import shutil
import subprocess
import sys

import pytest

from benchmarks.replay_drill import drill
from isotrain.paths import CHECKOUT
from tests.checkpoint.lives import layout
from tests.harness import isotrain
from tests.toys import TINY, toy

SOURCE = """from tests.toys import Net
class Mine(Net):
    def on_update(self, step):
        self.scale = 1.0 if step < 4 else 1.0
    def forward(self, batch):
        return {"loss": super().forward(batch)["loss"] * getattr(self, "scale", 1.0)}
"""
EDITED = SOURCE.replace("else 1.0", "else 1.25")
MINE = ["train", *toy(dropout=0.1), "++model._target_=replayed.Mine", "checkpoint.keep_every=2"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("replay")
    (home / "replayed.py").write_text(SOURCE)
    isotrain(*MINE, "exact=true", "trainer.log_every=100", "run_dir=run", cwd=home)
    return home


@pytest.fixture
def home(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "home", ignore=shutil.ignore_patterns("*.pyc"))


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_the_stored_code_repeats_on_another_layout_and_an_edit_is_located(home):
    before = contents(home / "run")
    (home / "replayed.py").write_text(EDITED)
    output = isotrain("replay", "run", *layout("zero3", 2), cwd=home)
    assert "repeat bit for bit, from step 1 to 6" in output
    output = isotrain("replay", "run", "--code=current", "--checkpoint=2", cwd=home, code=1)
    assert "differs first at update 4, in blocks.0.0.weight" in output and "replayed.py" in output
    assert contents(home / "run") == before


def test_an_edited_copy_needs_trust_and_a_missing_module_names_the_copy(home):
    (home / "replayed.py").unlink()
    assert str(home / "run/code") in isotrain("replay", "run", "--code=current", cwd=home, code=1)
    (home / "run/code/replayed.py").write_text(f"{SOURCE}open('ran', 'w').close()\n")
    assert "--trust" in isotrain("replay", "run", cwd=home, code=1)
    assert not (home / "ran").exists()
    assert "from step 1 to 3" in isotrain(
        "replay", "run", "--trust", "trainer.pause_at=3", cwd=home
    )
    assert (home / "ran").exists()


@pytest.mark.slow
def test_a_branch_that_is_not_exact_repeats_to_rounding(home):
    isotrain(*MINE, "run_dir=plain", cwd=home)
    changes = ["optimizer.lr=0.01", "checkpoint.keep_every=null", "checkpoint.keep=1"]
    isotrain("branch", "plain", "--checkpoint=2", *changes, "run_dir=branch", cwd=home)
    assert "to rounding, from step 3 to 6" in isotrain(
        "replay", "branch", *layout("ddp", 2), cwd=home
    )
    (home / "replayed.py").write_text(EDITED)
    assert "update 4: train/loss" in isotrain(
        "replay", "branch", "--code=current", cwd=home, code=1
    )


@pytest.mark.slow
@pytest.mark.skipif(not CHECKOUT, reason="an installed engine's models are not copied")
def test_the_copy_of_a_built_in_model_is_used_too(tmp_path):
    isotrain("train", *TINY, f"run_dir={tmp_path}")
    with open(tmp_path / "code/isotrain/models/gpt.py", "a") as file:
        file.write("GPT.init_weights = lambda self, module: None\n")
    assert "differs first at update 1" in isotrain("replay", tmp_path, "--trust", code=1)


@pytest.mark.slow
def test_git_bisect_finds_the_commit(home):
    def git(*words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *words]
        return subprocess.run(command, cwd=home, capture_output=True, text=True, timeout=300).stdout

    git("init")
    for number, source in enumerate([SOURCE, SOURCE, EDITED, EDITED]):
        (home / "replayed.py").write_text(f"{source}VERSION = '{'v' * number}'\n")
        git("add", "replayed.py")
        git("commit", "-m", f"Version {number}")
    git("bisect", "start", "HEAD", "HEAD~3")
    output = git(
        "bisect", "run", sys.executable, "-m", "isotrain", "replay", "run", "--code=current"
    )
    assert "Version 2" in output.partition("is the first bad commit")[2]


@pytest.mark.slow
def test_a_flipped_bit_is_located(tmp_path):
    assert drill(0, str(tmp_path / "run"))


def test_eval_refuses_code_that_computes_other_losses(home):
    (home / "replayed.py").write_text(EDITED)
    assert "changed what the model computes" in isotrain("eval", "run", cwd=home, code=1)


def test_eval_refuses_a_split_that_holds_trained_samples(home):
    assert "trained on" in isotrain("eval", "run", "++data.val_fraction=0.5", cwd=home, code=1)
