"""`isotrain new`, `make rename`, and how a command finds the project that it runs in."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pytest
import yaml

from isotrain import paths
from isotrain.commands import new
from isotrain.config.compose import compose
from isotrain.errors import UserError
from tests.harness import ROOT, curve, isotrain

SMALL = ["experiment=project", "model.layers=1", "model.width=16", "data.val_fraction=0.005"]
SMALL += ["trainer.max_steps=2", "trainer.sample_tokens=0", "logger=none", "device=cpu"]


@pytest.fixture
def project(tmp_path):
    new.main([str(folder := tmp_path / "Lab of-Mine")])
    return folder


def files_in(folder):
    found = (file for file in folder.rglob("*") if file.is_file())
    return {str(f.relative_to(folder)): f.read_bytes() for f in found if f.suffix != ".pyc"}


def write_option(conf, lr):
    (conf / "optimizer").mkdir(parents=True)
    node = {"_target_": "torch.optim.AdamW", "lr": lr}
    (conf / "optimizer/adamw.yaml").write_text(yaml.safe_dump(node))


def test_a_new_project_holds_only_what_is_its_own(project):
    files = files_in(project)
    assert {name.partition("/")[0] for name in files} == {
        *(".github", ".gitignore", "Makefile", "README.md", "pyproject.toml"),
        *("conf", "src", "tests", "train.py", "sweep.py"),
    }
    assert {name.rpartition("/")[2] for name in files if "conf/" in name} == {"project.yaml"}
    assert os.listdir(project / "src") == ["lab_of_mine"]
    assert b"trainer.config.project." in files["src/lab_of_mine/loop.py"]
    settings = tomllib.loads(files["pyproject.toml"].decode())["project"]
    assert settings["dependencies"] == [f"isotrain @ {ROOT.resolve().as_uri()}"]


def test_a_folder_in_use_is_left_alone(project):
    before = files_in(project)
    with pytest.raises(UserError, match="is in use"):
        new.main([str(project)])
    assert files_in(project) == before


@pytest.mark.parametrize("name", ["torch", "json", "class", "2025", "train", "isotrain"])
def test_a_package_never_hides_a_module(name, tmp_path):
    with pytest.raises(UserError, match=name):
        new.main([str(tmp_path), "--name", name])
    new.main([str(tmp_path / name)])
    assert os.listdir(tmp_path / name / "src") == ["project"]


def test_the_engines_url_has_its_commit_and_no_password(monkeypatch):
    origin = {"url": "https://me:hunter2@example.org/a.git"}
    origin["vcs_info"] = {"vcs": "git", "commit_id": "abc"}
    installed = SimpleNamespace(read_text=lambda name: json.dumps(origin))
    monkeypatch.setattr(new, "CHECKOUT", None)
    monkeypatch.setattr(new.metadata, "distribution", lambda name: installed)
    assert new._engine_url() == "git+https://example.org/a.git@abc"
    origin["url"] = "file:///a"
    assert new._engine_url() == "git+file://localhost/a@abc"


def test_renaming_changes_the_project_alone(tmp_path):
    for part in ("src", "conf", "scripts", "tests/project"):
        shutil.copytree(ROOT / part, tmp_path / part, ignore=shutil.ignore_patterns("*.pyc"))
    old, before = new.package_in(ROOT).name, files_in(tmp_path)
    command = [sys.executable, "-S", tmp_path / "scripts/rename.py"]  # with nothing installed
    subprocess.run([*command, "other_name"], check=True, timeout=60)
    after = files_in(tmp_path)
    changed = {name for name in before if after.get(name) != before[name]}
    assert {name for name in changed if not name.startswith((f"src/{old}/", "tests/project/"))} == {
        f"conf/{group}/project.yaml" for group in ("data", "experiment", "model")
    }
    assert b"loop: other_name.loop.train" in after["conf/experiment/project.yaml"]
    subprocess.run([*command, old], check=True, timeout=60)
    assert files_in(tmp_path) == before


def test_the_nearest_option_wins(project, tmp_path, monkeypatch):
    write_option(project / "conf", 1.0)
    write_option(tmp_path / "more", 2.0)
    monkeypatch.chdir(project / "src")
    assert compose([]).optimizer["lr"] == 1.0
    assert compose([], str(tmp_path / "more")).optimizer["lr"] == 2.0
    assert compose(["experiment=project"]).model["_target_"] == "lab_of_mine.model.GPT"
    assert "lr: 1.0" in isotrain("train", "--cfg", "job", cwd=project)
    assert "lr: 2.0" in isotrain("train", "-c", "job", "-cd", tmp_path / "more", cwd=project)
    assert "lr: 1.0" in isotrain(project / "train.py", "--cfg", "job", cwd=tmp_path)


def test_a_sweeps_copy_of_conf_is_no_project(project, monkeypatch):
    write_option((sweep := project / "sweeps/a") / "conf", 1.0)
    (sweep / "sweep.json").write_text("{}")
    monkeypatch.chdir(sweep)
    assert paths.project_root() == project


def test_help_lists_both_kinds_of_option(project):
    (project / "conf/model/mine.yaml").write_text("_target_: torch.nn.Identity")
    options = isotrain(project / "train.py", "--help").partition("\nmodel: ")[2].splitlines()[0]
    assert {"mine", "gpt"} <= set(options.split(", "))


@pytest.mark.slow
def test_a_new_project_trains_by_multirun_and_by_sweep_with_no_install(project):
    isotrain(project / "train.py", "-m", *SMALL, "seed=0,1", "hydra.sweep.dir=all", cwd=project)
    isotrain(project / "sweep.py", *SMALL, "seed=0,1", "sweep.dir=grid", cwd=project)
    assert curve(project / "all/1", "val/loss") == curve(project / "grid/trial-001", "val/loss")
    assert "Once" in isotrain("sample", "1", "--prompt=Once", "--tokens=2", cwd=project / "all")
