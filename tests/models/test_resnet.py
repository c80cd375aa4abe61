import csv
import shutil

import pytest
import torch
from safetensors.torch import load_file

import isotrain as api
from isotrain.data.images import images
from isotrain.errors import UserError
from isotrain.models.resnet import ResNet
from tests.checkpoint.lives import layout
from tests.data.files import pictures, write
from tests.harness import isotrain


def batch_of(size):
    return {"inputs": torch.randn(size, 1, 9, 13), "targets": torch.arange(size) % 3}


def test_an_image_is_judged_alone_whatever_its_micro_batch():
    torch.manual_seed(0)
    model, batch = ResNet(3, channels=1, widths=[6, 6, 16], depth=2), batch_of(5)
    assert len(model.blocks) == 6
    parts = [model({key: value[i : i + 1] for key, value in batch.items()}) for i in range(5)]
    torch.testing.assert_close(model(batch), {key: sum(p[key] for p in parts) for key in parts[0]})


@torch.no_grad()
def test_init_weights_fills_every_parameter():
    model = ResNet(3)
    for parameter in model.parameters():
        parameter.fill_(torch.nan)
    for module in model.modules():
        model.init_weights(module)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_bf16_parameters_give_an_fp32_loss():
    assert ResNet(3, channels=1).bfloat16()(batch_of(2))["loss"].dtype == torch.float32


def test_an_empty_network_is_refused():
    with pytest.raises(UserError, match="must be positive"):
        ResNet(3, depth=0)


def test_predict_writes_classes_for_images_without_any(tmp_path):
    write(tmp_path, pictures("pets/=cat", "pets/dog", "new"))
    data = ["data=images", f"data.path={tmp_path}/pets", "data.val_fraction=0", "data.size=4"]
    run, small = tmp_path / "run", ["model.widths=[8]", "trainer.max_steps=2", "logger=none"]
    isotrain("train", "model=resnet", *data, *small, f"run_dir={run}")
    new = f"data.test_path={tmp_path}/new"
    isotrain("predict", run, new, "-o", tmp_path / "out.csv")
    isotrain("predict", run, new, "-o", tmp_path / "out.safetensors", *layout("zero3", 2))

    test = images(f"{tmp_path}/pets", test_path=f"{tmp_path}/new", val_fraction=0, size=4).test
    logits = api.load(run).classify({"inputs": torch.stack([one["inputs"] for one in test])})
    written = load_file(tmp_path / "out.safetensors")
    torch.testing.assert_close(written["probabilities"], logits.softmax(1))
    with open(tmp_path / "out.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["file"] for row in rows] == [f"{tmp_path}/new/{n}.ppm" for n in range(2)]
    assert [row["prediction"] for row in rows] == [["'=cat", "dog"][i] for i in logits.argmax(1)]
    assert [float(r["probability/dog"]) for r in rows] == pytest.approx(
        logits.softmax(1)[:, 1].tolist()
    )

    assert "No test sample has a label" in isotrain("eval", run, new, "--split=test", code=1)
    shutil.copytree(tmp_path / "pets/dog", tmp_path / "new/dog")
    assert "Only the 2 samples" in isotrain("eval", run, new, "--split=test")
