import json
import subprocess
import sys

import pytest

from tests.harness import ROOT, curve, isotrain, summary
from tests.toys import TINY
from tests.tracking.stand_in import KEY, serving


def records(run_dir):
    """What wandb itself reads from the run's one offline file, by kind."""
    (file,) = run_dir.glob("wandb/offline-run-*/*.wandb")
    inspect = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
    lines = subprocess.run(inspect, capture_output=True, check=True, timeout=60).stdout.splitlines()
    found = {}
    for record in map(json.loads, lines):
        found.setdefault(record["type"], []).append(record.get(record["type"]))
    return found


def test_each_job_of_a_multirun_has_its_own_run_in_one_group(tmp_path):
    overrides = [*TINY, "logger=wandb", "logger.tags=[small]", "device=cpu", "sharding=ddp,zero"]
    output = isotrain(ROOT / "train.py", "-m", *overrides, f"hydra.sweep.dir={tmp_path}/pair")
    assert output.count("wandb sync") == 2
    for job, strategy in enumerate(["ddp", "zero"]):
        folder = tmp_path / "pair" / str(job)
        found = records(folder)
        run = found["run"][0]
        assert (run["run_group"], run["tags"]) == ("pair", ["small"])
        assert run["run_id"] == summary(folder)["id"]
        assert run["config"]["update"]["sharding"]["strategy"] == strategy
        rows = [record["item"] for record in found["history"]]
        for name in ("train/loss", "lr", "val/loss"):
            assert {row["step"]: row[name] for row in rows if name in row} == curve(folder, name)
        final = {k: v for record in found["summary"] for k, v in record["update"].items()}
        assert (final["status"], final["val/loss"]) == ("finished", summary(folder)["val/loss"])
    assert summary(tmp_path / "pair/0")["id"] != summary(tmp_path / "pair/1")["id"]


def test_a_wandb_failure_does_not_end_training(tmp_path):
    output = isotrain("train", *TINY, "logger=wandb", "logger.project=a/b", f"run_dir={tmp_path}")
    assert "wandb failed, and the run goes on" in output
    assert summary(tmp_path)["status"] == "finished"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A self-hosted server, named only in the settings file of a home that has no key yet."""
    for name in ("MODE", "API_KEY", "IDENTITY_TOKEN_FILE", "BASE_URL", "CONFIG_DIR"):
        monkeypatch.delenv(f"WANDB_{name}", raising=False)
    monkeypatch.delenv("NETRC", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    with serving() as server:
        (settings := tmp_path / ".config/wandb/settings").parent.mkdir(parents=True)
        settings.write_text(f"[default]\nbase_url = {server.url}\n")
        yield server


def train(tmp_path):
    return isotrain("train", *TINY, "logger=wandb", f"run_dir={tmp_path / 'run'}")


def test_after_wandb_login_a_run_is_online(server, tmp_path):
    login = [sys.executable, "-m", "wandb", "login", "--host", server.url, KEY]
    subprocess.run(login, cwd=tmp_path, check=True, timeout=60)
    assert f"wandb: {server.url}/tester/isotrain/runs/" in train(tmp_path)
    sent = {row["step"]: row["train/loss"] for row in server.history() if "train/loss" in row}
    assert sent == curve(tmp_path / "run", "train/loss")


@pytest.mark.parametrize(
    ("netrc", "setting", "reason"),
    [
        (f"machine example.org password {KEY}", "", "because it has no key for {url}"),
        ("machine {host} login user password short", "", "because its key is not usable"),
        (f"machine {{host}} login user password {KEY}", "mode = offline", "`wandb offline` asked"),
    ],
)
def test_an_offline_run_says_why_and_contacts_nobody(server, tmp_path, netrc, setting, reason):
    (tmp_path / ".netrc").write_text(netrc.format(host=server.url.removeprefix("http://")))
    with open(tmp_path / ".config/wandb/settings", "a") as settings:
        settings.write(setting)
    output = train(tmp_path)
    assert reason.format(url=server.url) in output and "wandb sync" in output
    assert records(tmp_path / "run")["history"]
    assert server.requests == []
