"""Splits by name, the test split, lists of paths, globs, links and folds."""

import os
import pickle

import numpy as np
import pytest
import torch

from isotrain.data import Data, as_data, read_records
from isotrain.data.images import images
from isotrain.data.labelled import labelled
from isotrain.data.pairs import pairs
from isotrain.data.readers.files import find_files
from isotrain.data.text import text
from isotrain.errors import UserError
from tests.data.files import jsonl, notes, numbers_in, pictures, write
from tests.data.test_text import targets

THREE = [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


def splits(data):
    return [numbers_in(part) for part in (data.train, data.val, data.test)]


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl validation.jsonl test.jsonl",
        "TRAIN.JSONL Dev.jsonl Test.jsonl",
        "Training/a.jsonl Valid/a.jsonl Testing/a.jsonl",
        "sms_train.jsonl sms_eval.jsonl sms_test.jsonl",
        "sms.train.jsonl sms.valid.jsonl sms.test.jsonl",
        "trainset.jsonl ValData.jsonl test_set.jsonl",
        "train2017.jsonl val2017.jsonl test_unseen.jsonl",
        "d/train-00000-of-00001-a09b74b3ef9c3b56.jsonl d/validation-0-of-1.jsonl d/test-0.jsonl",
        "part1.jsonl val.jsonl test.jsonl",
    ],
)
def test_files_and_folders_named_as_splits_are_splits(tmp_path, names):
    write(tmp_path, {name: notes(4 * i) for i, name in enumerate(names.split())})
    assert splits(labelled(str(tmp_path))) == THREE
    assert splits(labelled(f"{tmp_path}/**/*")) == THREE


def test_splits_may_be_named_again_and_are_never_read_as_one(tmp_path):
    files = {"train.jsonl": notes(0), "dev.jsonl": notes(4), "test.jsonl": notes(8)}
    root = write(tmp_path / "a", files | {"sample_submission.csv": "id\n1\n"})
    assert splits(labelled(root)) == splits(labelled(root, root)) == THREE
    assert numbers_in(labelled(root, f"{root}/test.jsonl").val) == THREE[2]
    for path in root, f"{root}/*.jsonl":
        found = [
            read_records(path, ["text"], **{"split": s} if s else {}) for s in ("", "val", "test")
        ]
        assert [[int(r["text"][5:]) for r in records] for records in found] == THREE
    with pytest.raises(UserError, match="lists the splits train, test"):
        list(read_records([f"{root}/train.jsonl", f"{root}/test.jsonl"], ["text"]))
    with pytest.raises(UserError, match="has no split 'val'"):
        list(read_records(f"{root}/train.jsonl", ["text"], split="val"))
    with pytest.raises(UserError, match="no training split"):
        labelled(write(tmp_path / "c", {"val.jsonl": notes(0), "test.jsonl": notes(4)}))


def files_named(names):
    every = pictures("cat", "dog", *(name for name in names.split() if "." not in name))
    tables = {name: notes(4 * i) for i, name in enumerate(names.split()) if "." in name}
    return tables if "jsonl" in names or "txt" in names.split()[0] else every | tables


@pytest.mark.parametrize(
    ("build", "names", "message"),
    [
        (labelled, "a.jsonl b.xlsx", "look like data.*b.xlsx.*glob"),
        (labelled, "a.jsonl b.jsonl.zst", "look like data"),
        (labelled, "a.jsonl a.jsonl.1", "look like data"),
        (labelled, "train.jsonl test.jsonl more.jsonl", "outside its splits.*more.jsonl"),
        (labelled, "sms.jsonl sms_test.jsonl", "'sms_test.jsonl' .* data.test_path"),
        (labelled, "a.jsonl dev/b.jsonl", "'dev' .* data.val_path"),
        (text, "wiki.txt wiki.test.txt", "'wiki.test.txt' .* data.test_path"),
        (text, "a.txt b.docx", "look like data"),
        (images, "cat/3.HEIC", "look like data"),
        (images, "loose.png", "outside any class's folder"),
        (images, "testing/cat", "'testing' .* data.test_path"),
    ],
)
def test_data_is_neither_left_out_nor_trained_on_by_surprise(tmp_path, build, names, message):
    with pytest.raises(UserError, match=message):
        build(write(tmp_path, files_named(names)))


def test_what_is_no_data_or_was_named_outright_needs_no_word(tmp_path):
    root = write(tmp_path, files_named("a.jsonl a_test.jsonl a.xlsx a.zip LICENSE.txt get.py"))
    assert (
        numbers_in(labelled(root, test_path=f"{root}/a_test.jsonl", val_fraction=0).train)
        == THREE[0]
    )
    both = [f"{root}/a.jsonl", f"{root}/a_test.jsonl"]
    assert numbers_in(labelled(both, val_fraction=0).train) == THREE[0] + THREE[1]


@pytest.mark.parametrize(
    "layout", ["seg_{split}/{kind}", "seg_{split}/seg_{split}/{kind}", "{kind}/{split}"]
)
def test_image_folders_named_as_splits_are_never_classes(tmp_path, layout):
    kinds = {"Train": ["forest", "sea"], "dev": ["sea"], "TEST": ["forest"]}
    folders = [layout.format(split=split, kind=kind) for split in kinds for kind in kinds[split]]
    data = images(write(tmp_path, pictures(*folders)), size=2)
    assert data.info["classes"] == ["forest", "sea"]
    found = [[sample["targets"] for sample in part] for part in (data.train, data.val, data.test)]
    assert found == [[0, 0, 1, 1], [1, 1], [0, 0]]


def test_image_splits_without_classes_are_refused(tmp_path):
    with pytest.raises(UserError, match="named as splits are not classes"):
        images(write(tmp_path, pictures("train", "test")))


def test_a_list_of_paths_is_read_in_its_own_order(tmp_path):
    write(tmp_path, {"b.jsonl": notes(0), "a/1.jsonl": notes(4), "c1.jsonl": notes(8)})
    paths = [str(tmp_path / name) for name in ("b.jsonl", "a", "c*")]
    assert numbers_in(labelled(paths, val_fraction=0).train) == list(range(12))
    assert splits(labelled(paths, paths[1:2], test_path=paths[2:])) == THREE
    assert bytes(targets(text(paths[1::-1], seq_len=1, val_fraction=0).train)).startswith(b"ote 4")
    folders = [write(tmp_path / n, pictures(*kinds)) for n, kinds in (("x", "ab"), ("y", "bc"))]
    assert images(folders).info["classes"] == ["a", "b", "c"]
    with pytest.raises(UserError, match="a path or a list of paths"):
        text([])


def test_a_file_that_is_reached_twice_is_read_once(tmp_path):
    root = write(tmp_path, {"a.jsonl": notes(0)})
    for link in os.symlink, os.link:
        link(tmp_path / "a.jsonl", tmp_path / f"{link.__name__}.jsonl")
    for name in "xy":
        (tmp_path / name).symlink_to(tmp_path)
    assert numbers_in(labelled(root, val_fraction=0).train) == THREE[0]


def test_globs_skip_stray_files_and_take_brackets_in_names(tmp_path):
    stray = ["__MACOSX/a.txt", "a.txt~", "#a.txt#", "a.txt.bak", "b/a.txt.orig"]
    root = write(tmp_path / "set [1]", dict.fromkeys(["a.txt", "b/run [2]/c.txt", *stray], "text"))
    write(tmp_path / "set 1", {"a.txt": "other"})

    def names(pattern):
        return [os.path.relpath(file, root) for file in find_files(f"{root}/{pattern}", set())]

    assert names("**/*") == ["a.txt", "b/run [2]/c.txt"]
    assert names("*/run [2]/*.txt") == ["b/run [2]/c.txt"]
    assert names("*.bak") == ["a.txt.bak"]


def test_an_empty_shard_is_warned_of(tmp_path, caplog):
    text(write(tmp_path, {"1.txt": "some text", "2.txt": ""}), seq_len=2)
    assert "hold no text" in caplog.text and "2.txt" in caplog.text


@pytest.mark.parametrize("build", [text, pairs, labelled, images])
def test_the_test_split_is_read_only_when_asked_for_and_is_no_part_of_the_fingerprint(
    tmp_path, build
):
    rows = [
        dict.fromkeys(["text", "prompt", "response"], "x" * (50 + n)) | {"label": n % 2}
        for n in range(4)
    ]
    good = pictures("train/a", "train/b") if build is images else {"train.jsonl": jsonl(rows)}
    root = write(tmp_path, good)
    alone = as_data(build(root))
    write(tmp_path, {"test/a/0.png" if build is images else "test.jsonl": "{broken"})
    data = pickle.loads(pickle.dumps(as_data(build(root))))
    assert alone.test is None and data.fingerprint == alone.fingerprint
    with pytest.raises(UserError, match=r"not valid JSON|not a whole image"):
        len(data.test)


@pytest.mark.parametrize(
    ("dtype", "ids"),
    [
        ("<u2", [1, 3, 2, 1, 0, 3]),
        ("<u2", [50000, 7, 40000, 300, 0, 1]),
        ("<u4", [5, 64, 0, 17, 2, 9]),
        ("<i4", [50000, 7, 40000, 300, 0, 1]),
        ("<i8", [50000, 7, 40000, 300, 0, 1]),
    ],
)
def test_a_bin_file_is_read_at_the_width_of_its_ids(tmp_path, dtype, ids):
    root = write(tmp_path, {"train.bin": np.array(ids * 2, dtype).tobytes()})
    train = pickle.loads(pickle.dumps(text(root, seq_len=6, val_fraction=0).train))
    assert train[0]["tokens"].tolist() == ids


def test_wide_ids_beyond_the_vocabulary_are_refused(tmp_path):
    root = write(tmp_path, {"train.bin": np.array([40000, 128000, 5], "<u4").tobytes()})
    with pytest.raises(UserError, match=r"the id 128000.*32-bit"):
        text(root)


def test_text_has_a_test_split_in_the_alphabet_of_its_training(tmp_path):
    root = write(tmp_path / "a", {"train.txt": "abcabcabc", "test.txt": "cbacb"})
    data = text(root, seq_len=3, tokenizer="characters")
    assert data.tokenizer.decode(targets(data.test)) == "bacb"
    ids = {"train.bin": range(9), "validation.bin": [7, 8], "test.bin": [4, 5, 6]}
    data = text(
        write(tmp_path / "b", {n: np.array(i, "<u2").tobytes() for n, i in ids.items()}), seq_len=3
    )
    assert (targets(data.val), targets(data.test)) == ([8], [5, 6])


@pytest.mark.parametrize("new", ["text\nx\n", "text,label\nx,\n", "text,label\nx,-1\n"])
def test_test_texts_need_no_label(tmp_path, new):
    data = labelled(write(tmp_path, {"train.jsonl": notes(0), "test.csv": new}))
    assert data.collate(list(data.test))["targets"].tolist() == [-100]


def test_test_labels_have_the_numbers_of_training_and_no_others(tmp_path):
    root = write(tmp_path, {"train.jsonl": notes(0), "test.csv": "text,label\nx,spam\n"})
    assert labelled(root).test[0][1] == 1
    with pytest.raises(UserError, match=r"test data has the label 'Spam'.*Did you mean 'spam'"):
        len(labelled(write(tmp_path, {"test.csv": "text,label\nx,Spam\n"})).test)


def test_test_prompts_need_no_response_and_test_images_no_folder(tmp_path):
    files = {"train.csv": "prompt,response\na,b\nc,d\n", "test.csv": "prompt\nxy\n"}
    data = pairs(write(tmp_path / "a", files))
    batch = data.collate(list(data.test))
    assert (batch["tokens"].tolist(), batch["targets"].tolist()) == ([[*b"xy\n"]], [[-100] * 3])
    root = write(tmp_path / "b", pictures("cat", "dog"))
    new = write(tmp_path / "c", pictures("unknown"))
    for path in new, f"{new}/unknown", f"{new}/*/*.ppm":
        assert [sample["targets"] for sample in images(root, test_path=path).test] == [-100] * 2


def test_a_target_may_return_three_splits_and_named_validation_sets():
    class Untouchable:
        __len__ = __getitem__ = lambda *_: pytest.fail("the test split was read")

    val, test = {"news": [1, 2], "code": [3]}, Untouchable()
    data = as_data({"train": [0], "val": val, "test": test})
    assert data.val == val and data.test is test
    assert as_data(([0], val)).fingerprint == data.fingerprint
    for other in val | {"code": [4]}, {"news": [1, 2], "web": [3]}:
        assert as_data(([0], other)).fingerprint != data.fingerprint
    assert len(as_data({"train": list(range(10)), "test": test}, 0.2).val) == 2
    assert as_data({"train": list(range(10))}).val is None


def test_folds_hold_out_each_sample_once(tmp_path):
    root = write(tmp_path / "a", {"a.jsonl": notes(0, 11)})
    for build, content in (
        (lambda **fold: as_data(list(range(11)), **fold), list),
        (lambda **fold: as_data(Data(list(range(11)), fingerprint="mine"), **fold), list),
        (lambda **fold: labelled(root, **fold), numbers_in),
    ):
        parts = [build(folds=3, fold=fold) for fold in range(3)]
        assert sorted(n for data in parts for n in content(data.val)) == list(range(11))
        assert all(sorted(content(d.train) + content(d.val)) == list(range(11)) for d in parts)
        assert len({data.fingerprint for data in [*parts, build()]}) == 4
    root = write(tmp_path / "b", pictures("a", "b"))
    parts = [images(root, size=2, folds=2, fold=fold) for fold in range(2)]
    assert sorted(parts[0].val.samples) == sorted(parts[1].train.samples)
    assert parts[0].fingerprint != parts[1].fingerprint


def test_a_fold_of_a_text_is_one_stretch_that_no_training_window_enters(tmp_path):
    root = write(tmp_path, {"a.txt": "abcdefghijkl"})
    parts = [text(root, seq_len=2, stride=1, folds=3, fold=fold) for fold in range(3)]
    assert [bytes(targets(data.val)) for data in parts] == [b"bcd", b"efgh", b"ijkl"]
    windows = [bytes(torch.cat([s["tokens"], s["targets"][-1:]]).tolist()) for s in parts[1].train]
    assert windows == [b"abc", b"bcd", b"ijk", b"jkl"]


@pytest.mark.parametrize(
    ("built", "options", "message"),
    [
        ([1, 2, 3], {"folds": 4}, "from 2 to 3"),
        ([1, 2, 3], {"folds": 2, "fold": 2}, "not 2 and 2"),
        ([1, 2, 3], {"fold": 1}, "needs data.folds"),
        (([1, 2], [3]), {"folds": 2}, "has one of its own"),
    ],
)
def test_impossible_folds_are_refused(built, options, message):
    with pytest.raises(UserError, match=message):
        as_data(built, **options)
