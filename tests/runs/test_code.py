"""What a run records of the user's code and environment, and what it does when they change."""

import shutil
import subprocess

import pytest
import yaml

from tests.harness import curve, isotrain, summary

MINE = """
import torch
import keys

def data(token, url):
    assert token.startswith("made") and "password" in url
    x = torch.linspace(-1, 1, 40).view(-1, 1)
    return torch.utils.data.TensorDataset(x, x.square())

class Model(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.power = torch.nn.Linear(1, 1), 2 if "square" in kind else 1

    def forward(self, batch):
        errors = (self.layer(batch[0]) - batch[1]).abs()
        return {"loss": errors.pow(self.power).sum()}
"""
URL = "data.url='https://me:made-up-password@host.invalid/a.csv'"
TRAIN = ["train", "--config-dir=conf", "data=mine", "model=mine", URL, "trainer.max_steps=4"]
TRAIN += ["trainer.ema_decay=0.5", "device=cpu", "run_dir=run"]
ENV = {"TOKEN": "made-up-token", "KIND": "made-up-square", "PYTHONDONTWRITEBYTECODE": "1"}


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def paused(tmp_path_factory):
    home = tmp_path_factory.mktemp("paused")
    files = {
        "mine.py": MINE,
        "keys.py": "KEY = 'made-up-key'",
        ".gitignore": "keys.py",
        ".env": "KEY=",
        "conf/data/mine.yaml": "_target_: mine.data\ntoken: ${oc.env:TOKEN}\nurl: null",
        "conf/model/mine.yaml": "_target_: mine.Model\nkind: ${oc.env:KIND}",
    }
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        git(home, *command)
    (home / ".env").write_text("KEY=made-up-key")
    (home / "credentials.py").write_text("KEY = 'made-up-key'")
    isotrain(*TRAIN, "trainer.pause_at=2", cwd=home, env=ENV)
    return home


@pytest.fixture
def home(paused, tmp_path):
    return shutil.copytree(paused, tmp_path / "home", symlinks=True)


def edit(home, old, new):
    assert old in MINE
    (home / "mine.py").write_text(MINE.replace(old, new))


def test_a_run_keeps_the_imported_code_and_no_secret(paused):
    run = paused / "run"
    files = [file for file in run.rglob("*") if file.is_file()]
    assert any(file.suffix == ".wandb" for file in files)
    assert [file for file in files if b"made-up" in file.read_bytes()] == []
    assert (run / "code/mine.py").read_text() == MINE
    assert {"mine.py", "keys.py"} <= summary(run)["code"].keys()
    assert summary(run)["git_commit"] == git(paused, "rev-parse", "HEAD").strip() + "-dirty"
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["token"] == "${oc.env:TOKEN}"


def test_a_resume_asks_for_the_credentials_and_takes_a_rotated_token_and_a_new_metric(home):
    assert "again: data.url=" in isotrain("resume", "run", cwd=home, env=ENV, code=1)
    edit(home, ".sum()}", '.sum(), "mae": errors.sum()}  # new')
    env = ENV | {"TOKEN": "made-up-rotated"}
    output = isotrain("resume", "run", URL, "sharding=zero", cwd=home, env=env)
    assert "mine.py, $TOKEN. The model's losses are the same" in output and "made-up" not in output
    assert list(curve(home / "run", "val/mae")) == [4]
    assert (home / "run/code/mine.py").read_text() == MINE
    assert "mae" in (home / "run/code-2/mine.py").read_text()


@pytest.mark.slow
def test_an_edit_that_changes_the_loss_is_refused_until_it_is_undone_or_branched(home):
    edit(home, "errors.pow", "2 * errors.pow")
    before = (home / "run/metrics.jsonl").read_bytes()
    for command in (["resume"], ["eval"], ["predict", "--split=val", "-o", "out.jsonl"]):
        output = isotrain(command[0], "run", *command[1:], URL, cwd=home, env=ENV, code=1)
        assert "mine.py changed what the model computes" in output and "isotrain branch" in output
    assert (home / "run/metrics.jsonl").read_bytes() == before
    assert "mine.py" in isotrain("export", "run", cwd=home, env=ENV)
    assert "mine.py" in isotrain("branch", "run", URL, "run_dir=branch", cwd=home, env=ENV)
    edit(home, "import torch", "# A comment.\nimport torch")
    assert "Changed" not in isotrain("resume", "run", URL, cwd=home, env=ENV)


def test_a_new_term_of_the_loss_is_refused(home):
    edit(home, ".sum()}", '.sum(), "loss_aux": errors.sum()}')
    assert "loss_aux was 0 and" in isotrain("resume", "run", URL, cwd=home, env=ENV, code=1)


def test_a_variable_that_changes_the_model_is_refused_and_not_printed(home):
    output = isotrain(*TRAIN, cwd=home, env=ENV | {"KIND": "made-up-absolute"}, code=1)
    assert "$KIND changed what the model computes" in output and "made-up" not in output
