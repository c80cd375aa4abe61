"""Where `isotrain export` writes, and what it refuses to replace."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import isotrain as library
from isotrain.commands.export import main
from isotrain.errors import UserError
from tests.harness import isotrain


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(3, 3), nn.Linear(3, 3)
        self.last.weight = self.first.weight

    def forward(self, x):
        return self.last(self.first(x).tanh())


def samples():
    return torch.utils.data.TensorDataset(*torch.arange(240.0).view(2, 40, 3).sin())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "run"
    model = f"_target_:isotrain.models.Supervised,network:{{_target_:{__name__}.Tied}}"
    isotrain(
        *("train", "logger=none", "trainer.max_steps=2", f"run_dir={folder}", "~model", "~data"),
        f"+model={{{model},loss:{{_target_:torch.nn.MSELoss}}}}",
        f"+data={{_target_:{__name__}.samples}}",
    )
    return folder


@pytest.fixture
def export(run, monkeypatch):
    monkeypatch.setattr("isotrain.launch.console.setup", lambda **_: None)
    return lambda *arguments: main([str(run), *map(str, arguments)])


def test_a_supervised_runs_weights_load_into_the_users_class(run, export):
    export()
    network = Tied()
    network.load_state_dict(load_file(run / "export/network.safetensors"))
    torch.testing.assert_close(network.state_dict(), library.load(run).network.state_dict())


def test_dtype_casts_the_copies_and_never_the_final_weights(run, export, tmp_path):
    final = (run / "model.safetensors").read_bytes()
    export("--dtype", "bf16")
    export("--dtype", "bf16", "-o", tmp_path / "w.safetensors")
    with pytest.raises(UserError, match="final weights"):
        export("--dtype", "bf16", "-o", run / "model.safetensors", "--force")
    assert (run / "model.safetensors").read_bytes() == final
    expected = {
        key: value.bfloat16() for key, value in load_file(run / "model.safetensors").items()
    }
    torch.testing.assert_close(load_file(tmp_path / "w.safetensors"), expected, rtol=0, atol=0)
    assert load_file(tmp_path / "w/network.safetensors")["first.bias"].dtype == torch.bfloat16


def test_other_formats_and_other_files_are_left_alone(run, export, tmp_path):
    (tmp_path / "old.safetensors").write_text("mine")
    (tmp_path / "full").mkdir()
    (tmp_path / "full/notes.txt").write_text("mine")
    refusals = {
        tmp_path / "w.onnx": "writes safetensors",
        tmp_path / "old.safetensors": "--force",
        tmp_path / "full": "--force",
        tmp_path / "full.safetensors": "--force",
        run: "a run's own",
    }
    for output, message in refusals.items():
        with pytest.raises(UserError, match=message):
            export("-o", output)
    assert [file.read_text() for file in tmp_path.rglob("*.*")] == ["mine", "mine"]
    export("-o", tmp_path / "old.safetensors", "--force")
    export("-o", tmp_path / "full", "--force")
    assert load_file(tmp_path / "old.safetensors")
    assert {path.name for path in tmp_path.glob("full/*")} == {"notes.txt", "network.safetensors"}
