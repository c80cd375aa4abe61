import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.checkpoint.lives import TRAIN, stop_after
from tests.gate import Gate
from tests.harness import ROOT, Command, curve, isotrain, summary
from tests.steering.models import steered
from tests.toys import TINY, toy
from tests.tracking.stand_in import KEY, serving


def records(run_dir):
    """What wandb itself reads from the run's newest offline file, by kind."""
    file = max(run_dir.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime)
    inspect = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", file]
    lines = subprocess.run(inspect, capture_output=True, check=True, timeout=60).stdout.splitlines()
    found = {}
    for record in map(json.loads, lines):
        found.setdefault(record["type"], []).append(record.get(record["type"]))
    return found


@pytest.mark.slow
def test_each_job_of_a_multirun_has_its_own_run_in_one_group(tmp_path):
    overrides = [*TINY, "logger=wandb", "logger.tags=[small]", "device=cpu", "sharding=ddp,zero"]
    overrides.append(f"hydra.sweep.dir={tmp_path}/pair")
    output = isotrain(ROOT / "train.py", "-m", *overrides, env={"WANDB_RUN_ID": "shared"})
    assert output.count("wandb sync") == 2
    for job, strategy in enumerate(["ddp", "zero"]):
        folder = tmp_path / "pair" / str(job)
        found = records(folder)
        run = found["run"][0]
        assert (run["run_group"], run["tags"]) == ("pair", ["small"])
        assert run["display_name"].endswith(f"device=cpu sharding={strategy}")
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


@pytest.mark.slow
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


VARIABLES = {"PROJECT": "p", "NAME": "n", "TAGS": "a,b", "RUN_GROUP": "g", "RUN_ID": "given"}
VARIABLES = {f"WANDB_{name}": value for name, value in VARIABLES.items()}


def identity(run_dir):
    run = records(run_dir)["run"][0]
    return [run.get(key) for key in ("project", "display_name", "tags", "run_group", "run_id")]


@pytest.mark.slow
def test_variables_keys_and_stored_ids(tmp_path, monkeypatch):
    run, copy = tmp_path / "run", tmp_path / "copy"
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    stop_after(
        2, *TRAIN, "logger=wandb", "logger.job_type=try", "logger.notes=1.10", f"run_dir={run}"
    )
    found = records(run)
    assert identity(run) == ["p", "n", ["a", "b"], "g", "given"]
    assert (found["run"][0]["job_type"], found["run"][0]["notes"]) == ("try", "1.10")
    assert found["exit"][0]["exit_code"] == 255
    shutil.copytree(run, copy, symlinks=True)

    keys = ["logger.project=q", "logger.name=2024.10", "logger.tags=[1e3]", "logger.group=h"]
    isotrain("branch", run, *keys, f"run_dir={tmp_path}/branch")
    own_id = summary(tmp_path / "branch")["id"]
    assert (
        identity(tmp_path / "branch") == ["q", "2024.10", ["1e3"], "h", own_id]
        and own_id != "given"
    )

    for name in VARIABLES:
        monkeypatch.delenv(name)
    assert "an id of its own" in isotrain("resume", copy, "logger=none")
    run.rename(moved := tmp_path / "moved")
    isotrain("resume", moved, env={"WANDB_RUN_ID": "other"})
    assert (
        identity(moved) == ["p", "n", ["a", "b"], "g", "given"] and summary(copy)["id"] != "given"
    )


def test_a_chosen_folder_has_a_readable_name_and_media_and_weights_are_logged(tmp_path):
    shows = steered("Shows", "logger=wandb", "logger.artifacts=true", "checkpoint.mode=max")
    homes = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("DATA", "CACHE")}
    isotrain("train", *shows, "optimizer.lr=0.02", cwd=tmp_path, env=homes)
    (run,) = tmp_path.glob("outputs/*")
    found = records(run)
    assert found["run"][0]["display_name"].endswith("mode=max lr=0.02")
    assert {"media/story", "media/noise"} <= {
        k.split(".")[0] for r in found["history"] for k in r["item"]
    }
    models = [artifact for artifact in found["artifact"] if artifact["type"] == "model"]
    assert [set(artifact["aliases"]) - {"latest"} for artifact in models] == [{"best"}, {"final"}]
    assert models[0]["digest"] != models[1]["digest"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, "online"])
def test_a_server_that_never_answers(server, tmp_path, mode):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        env = {"WANDB_BASE_URL": url, "WANDB_API_KEY": KEY}
        env |= {"WANDB_MODE": mode, "WANDB_INIT_TIMEOUT": "2"} if mode else {}
        output = isotrain(
            "train", *TINY, "logger=wandb", f"run_dir={tmp_path}/run", env=env, timeout=60
        )
    if mode:
        assert "wandb failed" in output and "offline" not in output
    else:
        assert "its server did not take the run" in output and records(tmp_path / "run")["history"]


@pytest.mark.slow
def test_an_agent_drives_train_py(server, tmp_path):
    server.sweep = (ROOT / "examples/wandb_sweep.yaml").read_text()
    values = dict(override.split("=") for override in TINY if not override.startswith("logger"))
    values |= {"optimizer.lr": 1.5e-05, "model.tie_embeddings": True}
    arguments = {key: {"value": value} for key, value in values.items()}
    program = str(ROOT / "train.py")
    server.commands = [{"type": "run", "run_id": "drawn", "program": program, "args": arguments}]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    agent = [sys.executable, "-m", "wandb", "agent", "--count=1", "tester/team/sweep1"]
    env = os.environ | {"WANDB_API_KEY": KEY, "PATH": path}
    subprocess.run(agent, cwd=tmp_path, env=env, check=True, timeout=120)
    (run,), (sent,) = tmp_path.glob("outputs/*"), server.runs()
    assert (summary(run)["id"], summary(run)["status"]) == ("drawn", "finished")
    assert (sent["name"], sent["project"], sent["sweep"]) == ("drawn", "team", "sweep1")
    assert max(curve(run, "lr").values()) == 1.5e-05
    assert [row["val/loss"] for row in server.history() if "val/loss" in row][-1] == summary(run)[
        "val/loss"
    ]


def steps_sent(server):
    return [row["step"] for row in server.history() if "train/loss" in row]


def test_a_sigterm_to_every_process_loses_no_row_and_no_summary(server, tmp_path):
    gate, run, env = Gate(tmp_path), tmp_path / "run", {"WANDB_API_KEY": KEY}
    command = Command("train", *gate.overrides, "logger=wandb", f"run_dir={run}", env=env)
    command.until(gate.waiting)
    parent = psutil.Process(command.pid)
    for process in [*parent.children(recursive=True)[::-1], parent]:
        process.terminate()
    output = command.wait().output
    assert set(steps_sent(server)) == {1, 2, 3, 4}, output
    files = (request.get("files", {}) for _, request in server.requests)
    summaries = [f["wandb-summary.json"]["content"][-1] for f in files if "wandb-summary.json" in f]
    assert json.loads(summaries[-1])["status"] == "interrupted"


@pytest.mark.slow
def test_the_wait_for_uploads_ends_and_a_resume_logs_what_is_missing(server, tmp_path):
    env = {"WANDB_API_KEY": KEY, "WANDB_FINISH_TIMEOUT": "2"}
    train = ["train", *toy(), "logger=wandb", f"run_dir={tmp_path}/run"]
    isotrain(*train, "trainer.pause_at=2", env=env | {"WANDB_FINISH_TIMEOUT": "30"})
    server.refuses_rows = True
    output = isotrain(*train, "trainer.pause_at=4", env=env)
    assert "For the rest: wandb sync" in output and steps_sent(server) == [1, 2]
    server.refuses_rows = False
    isotrain(*train, env={"WANDB_API_KEY": KEY})
    assert steps_sent(server) == [1, 2, 3, 4, 5, 6]


def test_the_command_that_wandb_records_holds_no_password(tmp_path):
    url = "+project.url='https://me:hunter2@example.invalid/a'"
    recorded = {"WANDB__DISABLE_META": "false", "WANDB__DISABLE_MACHINE_INFO": "false"}
    isotrain("train", *toy(), "logger=wandb", url, cwd=tmp_path, env=recorded)
    (run,) = tmp_path.glob("outputs/*")
    assert "<masked>@example.invalid" in str(records(run)["environment"])
    files = (file for file in run.rglob("*") if file.is_file())
    assert not [file for file in files if b"hunter2" in file.read_bytes()]
