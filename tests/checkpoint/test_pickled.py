"""init_from reads what `torch.save` and Lightning write, and runs none of it."""

import argparse
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from isotrain.checkpoint import State, load_weights, transfer
from isotrain.errors import UserError
from tests.zero.cuts import assert_identical, cut


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))


def loaded(file, skip=(), rename=None):
    model, adapt = network(), partial(transfer.adapt, skip, rename or {})
    load_weights(file, State(model, None, cut(model, "flat")), adapt=adapt)
    return model.state_dict()


def adam_state(model):
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(2, 3)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_state_dict_alone_or_beside_the_optimizers(tmp_path, zipped):
    model = network()
    beside = {"optimizer": adam_state(model), "loss": torch.ones(()), "model": model.state_dict()}
    for name, content in {"a.pt": model.state_dict(), "b.PTH": beside}.items():
        torch.save(content, tmp_path / name, _use_new_zipfile_serialization=zipped)
        assert_identical(loaded(tmp_path / name), model.state_dict())


def test_lightnings_file_with_its_hyperparameters_and_prefix(tmp_path):
    model, file = network(), tmp_path / "last.ckpt"
    settings = [argparse.Namespace(a=Path("x")), OmegaConf.create({"a": [1]}), np.float32(1)]
    content = {"pytorch-lightning_version": "2.5.0", "hyper_parameters": settings}
    content |= {"state_dict": model.state_dict(prefix="net."), "other": {"x": torch.ones(1)}}
    torch.save(content, file)
    with pytest.raises(UserError, match=r"Add 'init_rename=\{net:\*\}'"):
        loaded(file)
    assert_identical(loaded(file, rename={"net": "*"}), model.state_dict())


def test_of_two_state_dicts_the_user_chooses(tmp_path):
    weights, file = {key: network().state_dict() for key in ("model", "ema")}, tmp_path / "a.pt"
    torch.save(weights, file)
    with pytest.raises(UserError, match=r"not in the model: ema\.0\.bias"):
        loaded(file)
    assert_identical(loaded(file, ["model"], {"ema": "*"}), weights["ema"])


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_nothing_in_the_file_is_run(tmp_path):
    file, made, weights = tmp_path / "a.pt", tmp_path / "made", network().state_dict()
    torch.save({"model": weights, "extra": Calls(shutil.copyfile, (__file__, str(made)))}, file)
    assert_identical(loaded(file), weights)
    torch.save({"model": weights, "extra": Calls(os.mkdir, (str(made),))}, file)
    with pytest.raises(UserError, match="without running code"):
        loaded(file)
    assert not made.exists()


def test_files_without_weights_are_refused(tmp_path):
    torch.save(network(), file := tmp_path / "a.pt")
    with pytest.raises(UserError, match="holds no state_dict"):
        loaded(file)
    for content in (file.read_bytes()[:300], b"", b"version https://git-lfs.github.com/spec/v1"):
        file.write_bytes(content)
        with pytest.raises(UserError, match="is damaged"):
            loaded(file)
