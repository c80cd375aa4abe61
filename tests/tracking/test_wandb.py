import json
import subprocess
import sys

from isotrain.tracking.wandb_run import has_key
from tests.harness import ROOT, curve, isotrain, summary
from tests.toys import TINY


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


def test_a_key_is_found_in_the_environment_or_in_netrc(monkeypatch, tmp_path):
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(netrc := tmp_path / "netrc"))
    assert not has_key()
    netrc.write_text("machine example.org login user password x")
    assert not has_key()
    netrc.write_text("machine api.wandb.ai login user password x")
    assert has_key()
    netrc.unlink()
    monkeypatch.setenv("WANDB_API_KEY", "x")
    assert has_key()
