import os

import numpy as np
import pytest
import torch
from PIL import Image

from isotrain.data.images import images
from isotrain.errors import UserError
from isotrain.training.seeds import reseed
from tests.data.files import greys, picture, write


def draw(root, classes=("cat", "dog"), ending=".png"):
    rng = np.random.default_rng(len(classes))
    for name in classes:
        (root / name).mkdir(parents=True)
        for number in range(5):
            pixels = rng.integers(0, 256, (12, 16, 3), np.uint8)
            Image.fromarray(pixels).save(root / name / f"{number}{ending}")
    return str(root)


def inputs(dataset, seed=0):
    reseed(seed)
    return torch.stack([sample["inputs"] for sample in dataset])


def test_stray_files_and_upper_case_change_nothing(tmp_path):
    clean = images(draw(tmp_path / "clean"), size=8)
    root = tmp_path / "mes données"
    draw(root, ending=".PNG")
    for name in ".DS_Store", "cat/Thumbs.db", "cat/._0.PNG", "dog/notes.txt", "__MACOSX/cat/1.png":
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"\0")
    messy = images(str(root), size=8)
    assert (messy.info, messy.fingerprint) == (clean.info, clean.fingerprint)
    assert torch.equal(inputs(messy.train), inputs(clean.train))


def test_augmentation_follows_the_seed_and_spares_validation(tmp_path):
    data = images(draw(tmp_path), size=8, val_fraction=0.3)
    assert inputs(data.train).shape == (10 - len(data.val), 3, 8, 8)
    assert torch.equal(inputs(data.train, 1), inputs(data.train, 1))
    assert not torch.equal(inputs(data.train, 1), inputs(data.train, 2))
    assert torch.equal(inputs(data.val, 1), inputs(data.val, 2))


def test_images_are_mirrored_only_if_asked(tmp_path):
    root = draw(tmp_path)
    plain, mirrored = (images(root, size=8, shift=0, **more).train for more in ({}, {"flip": True}))
    assert torch.equal(inputs(plain, 1), inputs(plain, 2))
    assert not torch.equal(inputs(mirrored), inputs(plain))


def test_new_images_need_only_the_runs_info(tmp_path):
    data = images(draw(tmp_path / "a"), size=8, test_path=(new := draw(tmp_path / "b", ["dog"])))
    alone = images("/gone", size=8, test_path=new, trained_info=data.info)
    torch.testing.assert_close(list(alone.test), list(data.test))


def test_train_and_val_folders_are_splits_and_not_classes(tmp_path):
    draw(tmp_path / "train")
    draw(tmp_path / "Val", ["dog"])
    data = images(str(tmp_path))
    assert data.info["classes"] == ["cat", "dog"] and len(data.train) == 10
    assert [sample["targets"] for sample in data.val] == [1] * 5
    with pytest.raises(UserError, match=r"no class 'dogs'\. Did you mean 'dog'"):
        images(str(tmp_path), draw(tmp_path / "other", ["dogs"]))


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    upright = np.array([[0, 255], [128, 64]], np.uint8)
    turned = Image.Exif()
    turned[0x0112] = 3  # upside down
    clear = np.dstack([np.where(upright == 255, 0, upright), np.where(upright == 255, 0, 255)])
    for name, pixels, options in (
        ("grey", upright, {}),
        ("deep", upright.astype(np.uint16) * 257, {}),
        ("turned", upright[::-1, ::-1], {"exif": turned}),
        ("clear", clear.astype(np.uint8), {}),
    ):
        (tmp_path / name).mkdir()
        Image.fromarray(pixels).save(tmp_path / name / "0.png", **options)
    data = images(str(tmp_path), size=2, shift=0, flip=False, val_fraction=0)
    assert torch.equal(inputs(data.train), torch.tensor(upright).expand(4, 3, 2, 2) / 127.5 - 1)


RAMP = np.arange(256).reshape(16, 16)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("12-bit.png", lambda grey: picture((grey * 16 + 7).astype(np.uint16), "PNG")),
        ("10-bit.tif", lambda grey: picture((grey * 4).astype(">u2"))),
        ("16-bit.pgm", lambda grey: b"P5 16 16 65535 " + (grey * 257).astype(">u2").tobytes()),
        ("int32.tif", lambda grey: picture((grey * 257).astype(np.int32))),
        ("signed.tif", lambda grey: picture((grey * 8 - 1024).astype(np.int32))),
        ("unit.tif", lambda grey: picture((grey / 255).astype(np.float32))),
        ("centred.tif", lambda grey: picture((grey / 127.5 - 1).astype(np.float32))),
    ],
)
def test_deep_images_keep_256_greys_on_one_scale(tmp_path, name, save):
    root = write(tmp_path, {f"bright/{name}": save(RAMP), f"dark/{name}": save(RAMP // 4)})
    data = images(root, size=16, shift=0, flip=False, val_fraction=0)
    assert np.array_equal(greys(data.train), [RAMP, RAMP // 4])


def test_values_that_do_not_fit_are_named(tmp_path, caplog):
    dim = picture(RAMP.astype(np.uint16))
    files = {"train/a/0.tif": dim, "train/b/0.tif": dim}
    images(write(tmp_path, files | {"val/a/0.tif": picture((RAMP * 9).astype(np.uint16))}))
    assert "validation images have values from 0 to 2295, which are clipped" in caplog.text
    with pytest.raises(UserError, match=r"0\.tif holds NaN"):
        images(write(tmp_path, {"val/a/0.tif": picture(np.full((2, 2), np.nan, np.float32))}))


def test_an_image_that_changes_during_the_run_stops_it(tmp_path):
    data = images(draw(tmp_path), val_fraction=0)
    os.utime(tmp_path / "cat/0.png", (0, 0))
    with pytest.raises(UserError, match=r"0\.png changed during the run"):
        data.train[0]


def test_mistakes_are_named_before_training(tmp_path):
    draw(tmp_path)
    with pytest.raises(UserError, match="a folder of images for each"):
        images(str(tmp_path / "cat"))
    cut = tmp_path / "dog" / "3.png"
    cut.write_bytes(cut.read_bytes()[:200])
    with pytest.raises(UserError, match=r"3\.png is not a whole image"):
        images(str(tmp_path))
