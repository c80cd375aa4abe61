"""Hugging Face data sets, on folders that are written here."""

import numpy as np
import pytest
import torch

from isotrain import build
from isotrain.config.compose import compose
from isotrain.data import as_data, read_records
from isotrain.data.chat import chat
from isotrain.data.hf import hf
from isotrain.data.labelled import labelled
from isotrain.data.pairs import pairs
from isotrain.data.text import text
from isotrain.errors import UserError
from tests.data.files import greys, jsonl, notes, numbers_in, picture, pictures, write

datasets = pytest.importorskip("datasets")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")


def save(folder, features=None, **splits):
    parts = {
        n: datasets.Dataset.from_list(rows, features and datasets.Features(features))
        for n, rows in splits.items()
    }
    datasets.DatasetDict(parts).save_to_disk(
        folder, num_shards={"train": 2} if "train" in parts else None
    )
    return str(folder)


@pytest.mark.parametrize("read", [text, pairs, chat])
def test_a_saved_data_set_gives_the_samples_of_the_same_records_in_files(tmp_path, read):
    rows = [
        {
            "text": "word " * n,
            "prompt": f"{n}?",
            "response": f"{n}.",
            "messages": [{"role": "assistant", "content": f"{n}"}],
        }
        for n in range(1, 9)
    ]
    splits = {"train": rows[:4], "validation": rows[4:6], "test": rows[6:]}
    files = read(
        write(tmp_path / "a", {f"{n}.jsonl": jsonl(r) for n, r in splits.items()}), seq_len=48
    )
    overrides = [f"data.path={save(tmp_path / 'b', **splits)}", f"data.task={read.__name__}"]
    data = build.data(compose(["data=hf", "data.seq_len=48", *overrides]))
    assert data.fingerprint == files.fingerprint
    torch.testing.assert_close(data.collate(list(data.test)), files.collate(list(files.test)))


def test_class_labels_keep_their_names_and_numbers(tmp_path):
    features = {
        "sentence": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["2", "1", "N/A"]),
    }
    train, test = (
        [{"sentence": str(labels), "label": n} for n in labels] for labels in ([0, 1, 2], [-1, 1])
    )
    root = save(tmp_path / "a", features, train=train, test=test, unsupervised=test)
    data = hf(root, "labelled", text_column="sentence", val_fraction=0)
    assert data.info["classes"] == ["2", "1", "N/A"]
    assert [[label for _, label in part] for part in (data.train, data.test)] == [
        [0, 1, 2],
        [-100, 1],
    ]
    with pytest.raises(UserError, match="row 1: 'label' must be text, but is null"):
        hf(root, "labelled", text_column="sentence", val_split="unsupervised")


def test_parquet_keeps_the_names_and_numbers_of_its_classes(tmp_path):
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["yes", "no"])
    )
    for name, labels in {"train": [0, 1], "test": [1, -1]}.items():
        rows = [{"text": name, "label": label} for label in labels]
        datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / "a" / f"{name}.parquet")
    records = list(read_records(tmp_path / "a", ["label"]))
    assert [(r.text("label"), r.number("label")) for r in records] == [("yes", 0), ("no", 1)]
    data = labelled(str(tmp_path / "a"), val_fraction=0)
    assert data.info["classes"] == ["yes", "no"] and [label for _, label in data.test] == [1, -100]
    with pytest.raises(UserError, match="row 2: 'label' must be text, but is null"):
        labelled(str(tmp_path / "a/test.parquet"))


@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("train.csv", ["00420", "1.50", "12"]),
        ("train.csv", ["null", "None", "TRUE"]),
        ("train.jsonl", [12, 1.5]),
        ("train.jsonl", ["2024-01-31", "2024-02-01"]),
    ],
)
def test_values_are_learnt_as_they_are_written(tmp_path, name, answers):
    table = "prompt,response\n" + "".join(f"Which?,{answer}\n" for answer in answers)
    lines = jsonl({"prompt": "Which?", "response": answer} for answer in answers)
    root = write(tmp_path / "a", {name: table if name.endswith("csv") else lines})
    assert hf(root, "pairs", val_fraction=0).fingerprint == pairs(root, val_fraction=0).fingerprint


def test_images_inside_a_data_set_and_beside_it(tmp_path):
    def row(grey, label):
        return {"img": {"bytes": picture(np.full((2, 2), grey, np.uint8), "PNG")}, "label": label}

    features = {"img": datasets.Image(), "label": datasets.ClassLabel(names=["night", "day"])}
    root = save(tmp_path / "a", features, train=[row(9, 0), row(200, 1)], test=[row(77, -1)])
    data = hf(root, "images", image_column="img", size=2, val_fraction=0)
    assert data.info["classes"] == ["night", "day"]
    samples = [*data.train, *data.test]
    assert [(g[0, 0], s["targets"]) for g, s in zip(greys(samples), samples, strict=True)] == [
        (9, 0),
        (200, 1),
        (77, -100),
    ]
    data = hf(
        write(tmp_path / "b", pictures("train/cat", "train/dog", "val/cat", "val/dog")),
        "images",
        size=2,
    )
    assert [(g[0, 0], s["targets"]) for g, s in zip(greys(data.val), data.val, strict=True)] == [
        (48, 0),
        (60, 0),
        (72, 1),
        (84, 1),
    ]


def test_a_folder_in_the_hubs_layout_opens_also_by_its_name(tmp_path, monkeypatch):
    files = {
        "data/train-00000-of-00001.jsonl": notes(0),
        "data/test-00000-of-00001.jsonl": notes(4),
    }
    root, load, asked = write(tmp_path / "a", files), datasets.load_dataset, []

    def hub(*arguments, **options):
        asked.append((arguments, options))
        return load(root)

    assert numbers_in(hf(root, "labelled").test) == [4, 5, 6, 7]
    monkeypatch.setattr(datasets, "load_dataset", hub)
    data = hf("someone/notes", "labelled", subset="short", revision="v1", val_split="test")
    assert asked == [(("someone/notes", "short"), {"revision": "v1"})]
    assert numbers_in(data.val) == [4, 5, 6, 7] and data.test is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Set data.train_split to one of: train_sft, train_gen"),
        ({"train_split": "train_stf"}, "Did you mean 'train_sft'"),
        ({"train_split": "train_sft", "column": "body"}, "no column 'body'"),
        ({"pack": True}, "data.pack: .* has no such argument"),
        ({"path": None}, "needs data.path"),
        ({"path": "./absent"}, "absent is not a folder"),
        ({"path": "someone/absent"}, "Cannot load the data set 'someone/absent'"),
    ],
)
def test_mistakes_are_named(tmp_path, options, message):
    root = save(tmp_path / "a", train_sft=[{"text": "a"}], train_gen=[{"text": "b"}])
    with pytest.raises(UserError, match=message):
        hf(**{"path": root} | options)


def test_a_target_may_return_a_dataset_dict(caplog):
    caplog.set_level("INFO", "isotrain")
    part = datasets.Dataset.from_dict({"x": [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], "y": [0, 1]})
    names = ["train", "validation_matched", "validation_mismatched", "test", "unsupervised"]
    data = as_data(datasets.DatasetDict(dict.fromkeys(names, part)))
    assert list(data.val) == names[1:3] and len(data.test) == 2
    assert data.collate([data.train[0], data.train[1]])["x"].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert "unsupervised are not used" in caplog.text
