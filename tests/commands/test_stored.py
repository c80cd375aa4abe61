"""What `eval` keeps, what `predict` needs, and which files a command may replace."""

import csv
import json
import sys

import pytest
import torch

from isotrain.commands.output import check_output
from isotrain.config.compose import compose
from isotrain.errors import UserError
from tests.harness import isotrain
from tests.toys import toy


class Signs(torch.utils.data.TensorDataset):
    """Whether a number lies above the mean of the training file."""

    def __init__(self, path, trained_info=None):
        with open(path) as lines:
            x = torch.tensor([[float(line)] for line in lines])
        self.info = trained_info or {"mean": x.mean().item(), "classes": ["-1", "+1"]}
        x = x - self.info["mean"]
        super().__init__(x, (x[:, 0] > 0).long())


class Sorter(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 2)

    def forward(self, batch):
        loss = torch.nn.functional.cross_entropy(
            super().forward(batch[0]), batch[1], reduction="sum"
        )
        return {"loss": loss, "target": batch[1]}

    def metrics(self, outputs):
        return {"confusion": torch.diag(outputs["target"].bincount(minlength=2))}

    def predict_step(self, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(x.square().sum() / 2, x)  # as a physical model might
        return {"prediction": batch[1], "centred": slope[:, 0], "more": [{"x": n} for n in x[:, 0]]}


def test_a_sweep_is_tested_and_used_without_its_training_data(tmp_path):
    (train := tmp_path / "train.txt").write_text("".join(f"{n}\n" for n in range(41)))
    (tmp_path / "new.txt").write_text("1\n30\n32\n")
    own = [f"+model._target_={__name__}.Sorter", f"+data._target_={__name__}.Signs"]
    own = [*(o for o in toy() if "_target_" not in o), *own, f"+data.path={train}"]
    isotrain("sweep", *own, "seed=0,1", "sweep.dir=s", cwd=tmp_path)
    train.unlink()
    new = "+data.test_path=new.txt"

    output = isotrain("eval", "s", "--split", "test", new, cwd=tmp_path)
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert [row["run"] for row in rows] == [str(tmp_path / f"s/trial-00{n}") for n in (0, 1)]
    (kept,) = tmp_path.glob("s/trial-000/evaluations/test-step-00000006*")
    assert (kept / "confusion.csv").read_text() == "class,-1,+1\n-1,1,0\n+1,0,2\n"
    isotrain("compare", "s", "--table", "t.csv", cwd=tmp_path)
    (row,) = csv.DictReader((tmp_path / "t.csv").read_text().splitlines())
    assert float(row["test/loss"]) == pytest.approx(sum(r["test/loss"] for r in rows) / 2)

    isotrain("predict", "s/trial-000", new, "-o", "out.csv", "num_processes=2", cwd=tmp_path)
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines[:2] == ["index,prediction,centred,more", '0,-1,-19.0,"{""x"": -19.0}"']
    assert [line[:9] for line in lines[2:]] == ["1,+1,10.0", "2,+1,12.0"]


def test_no_input_is_replaced_and_another_file_needs_a_yes(tmp_path, monkeypatch):
    for name in ("data/a.csv", "b1.csv", "linked.csv", "other.csv", "run/metrics.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for name in ("config.yaml", "summary.json", "notes.csv"):
        (tmp_path / "run" / name).touch()
    (tmp_path / "data/link.csv").symlink_to(tmp_path / "linked.csv")
    config = compose([])
    config.data |= {"path": str(tmp_path / "data"), "val_path": [str(tmp_path / "b*.csv")]}
    refused = dict.fromkeys(["data/a.csv", "b1.csv", "linked.csv"], "is an input")
    refused |= dict.fromkeys(["run/metrics.jsonl", "run/model.safetensors"], "a run's own")
    for name, message in refused.items():
        with pytest.raises(UserError, match=message):
            check_output(tmp_path / name, True, [config])

    monkeypatch.setattr(sys.stdin, "isatty", lambda: False)
    for name in ("other.csv", "run/notes.csv"):
        check_output(tmp_path / name, True, [config])
        with pytest.raises(UserError, match="--force"):
            check_output(tmp_path / name, False, [config])
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda _: "y")
    check_output(tmp_path / "other.csv", False, [config])
    monkeypatch.setattr("builtins.input", lambda _: "")
    with pytest.raises(UserError, match="left as it is"):
        check_output(tmp_path / "other.csv", False, [config])
