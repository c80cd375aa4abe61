import gzip
import json
import os
import pickle

import numpy as np
import pytest
import torch

from isotrain.data import as_data, load_tokenizer
from isotrain.data.stories import stories
from isotrain.data.text import text
from isotrain.errors import UserError

TEXT = stories(6) + "“Café”\n"


def targets(dataset):
    ids = torch.cat([sample["targets"] for sample in dataset])
    return ids[ids != -100].tolist()


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(file)


def test_the_built_in_text_is_large_and_never_changes():
    assert len(stories()) > 200_000
    assert as_data(text()).fingerprint == "57c94f176cb4342b7676da75d5cd8854"


@pytest.mark.parametrize("seq_len", [1, 7, 50, 100, 101, 899])
def test_each_held_out_token_is_a_target_once_and_is_never_trained_on(tmp_path, seq_len):
    ids = list(TEXT.encode()[:1000])
    data = text(write(tmp_path / "a.txt", bytes(ids)), seq_len=seq_len)
    assert targets(data.val) == ids[900:]
    assert targets(data.train) == ids[1 : 1 + 899 // seq_len * seq_len]
    assert data.train[0]["tokens"].tolist() == ids[:seq_len]
    assert data.val[0]["tokens"][0] == ids[899]


def test_a_stride_makes_only_training_windows_overlap(tmp_path):
    data = text(write(tmp_path / "a.txt", "abcdefghij"), seq_len=4, stride=1, val_fraction=0.3)
    assert [bytes(sample["tokens"].tolist()) for sample in data.train] == [
        b"abcd",
        b"bcde",
        b"cdef",
    ]
    assert bytes(targets(data.val)) == b"hij"


@pytest.mark.parametrize("tokenizer", ["bytes", "characters"])
def test_the_fingerprint_follows_the_text_and_not_how_it_was_saved(tmp_path, tokenizer, caplog):
    def fingerprint(name, content, **options):
        return text(write(tmp_path / name, content), tokenizer=tokenizer, **options).fingerprint

    clean = fingerprint("a.txt", TEXT)
    assert fingerprint("é b.TXT", TEXT.replace("\n", "\r\n").encode("utf-8-sig")) == clean
    assert fingerprint("c.txt.gz", gzip.compress(TEXT.encode("utf-16"))) == clean
    assert fingerprint("d.jsonl", json.dumps({"body": TEXT}), column="body") == clean
    assert not caplog.text
    for said in 1, 2:  # the second time from the cache
        assert fingerprint("e", TEXT.encode("cp1252")) == clean
        assert caplog.text.count("assumed Windows-1252") == said
    assert fingerprint("a.txt", TEXT.replace("the", "eht", 1)) != clean
    assert fingerprint("a.txt", TEXT, val_fraction=0.2) != clean


def test_folders_and_globs_join_documents_in_order(tmp_path, monkeypatch):
    files = {"b/2.csv": "text\nthree\nfour\n", "A.txt": "one", "b/1.jsonl": '{"text": "two"}'}
    stray = {".DS_Store": "\0", "b/._1.jsonl": "\0", "README.md": "no", "logo.png": "\0"}
    for name, content in (files | stray | {"z.txt": "held out"}).items():
        write(tmp_path / "set [1]" / name, content)
    monkeypatch.setenv("HOME", str(tmp_path))
    data = text("~/set [1]", "~/set [1]/z.txt", seq_len=1)
    assert bytes(targets(data.train)) == b"ne\0two\0three\0four"
    assert bytes(targets(data.val)) == b"eld out"
    data = text("~/set*/**/[12].*", seq_len=1, val_fraction=0)
    assert bytes(targets(data.train)) == b"wo\0three\0four" and data.val is None


def test_characters_cover_both_splits_and_survive_saving(tmp_path):
    paths = write(tmp_path / "a.txt", "abcabc"), write(tmp_path / "b.txt", "cé字")
    data = pickle.loads(pickle.dumps(text(*paths, seq_len=2, tokenizer="characters")))
    assert data.info["vocab_size"] == 5
    data.tokenizer.save(tmp_path / "saved")
    assert load_tokenizer(tmp_path / "saved").decode(targets(data.val)) == "é字"
    reused = text(paths[0], seq_len=2, tokenizer=str(tmp_path / "saved"))
    assert reused.info["vocab_size"] == 5
    with pytest.raises(UserError, match="has no 'z'"):
        data.tokenizer.encode("z")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "corpus.txt"}, "does not exist. Did you mean 'corpus1.txt'"),
        ({"path": "dta/short.txt"}, "does not exist. Did you mean 'data'"),
        ({"path": "*.csv"}, "No file matches"),
        ({"path": "data/empty.txt"}, "empty.txt is empty"),
        ({"path": "data/empty.txt", "tokenizer": "characters"}, "empty.txt is empty"),
        ({"path": "data/short.txt"}, "short.txt is too short.* needs 65"),
        ({"val_path": "data/empty.txt"}, "empty.txt is empty or too short"),
        ({"val_fraction": 1.0}, "val_fraction must be"),
        ({"seq_len": 0}, "seq_len must be"),
        ({"tokenizer": "chars"}, "Did you mean 'characters'"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, options, message):
    for name, content in {"corpus1.txt": TEXT, "data/empty.txt": "", "data/short.txt": "a"}.items():
        write(tmp_path / name, content)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        text(**options)


@pytest.mark.parametrize("role", ["val_path", "test_path"])
def test_a_held_out_file_is_not_trained_on_under_any_name(tmp_path, monkeypatch, role):
    files = {"all/a.txt": TEXT, "all/b.txt": TEXT[::-1], "copy.txt": TEXT, "ids.bin": b"\1\0" * 99}
    for name, content in files.items():
        write(tmp_path / name, content)
    monkeypatch.chdir(tmp_path)
    held = {role: "copy.txt"}
    assert text("all", **held).fingerprint == text("all/b.txt", **held).fingerprint
    assert len(text("all", **held, keep_overlap=True).train) > len(text("all", **held).train)
    for path, other in ("all/a.txt", "copy.txt"), ("copy.txt", "copy.txt"), ("ids.bin", "ids.bin"):
        with pytest.raises(UserError, match=r"holds all the training text.*keep_overlap=true"):
            text(path, **{role: other})
        assert len(text(path, **{role: other}, keep_overlap=True).train)


def test_nanogpt_files_open_in_place(tmp_path, caplog):
    write(tmp_path / "train.bin", np.array([0, 1, 2, 1, 0], "<u2").tobytes())
    write(tmp_path / "val.bin", np.array([2, 2, 1], "<u2").tobytes())
    assert text(str(tmp_path), seq_len=2).info["vocab_size"] == 50304
    assert "assumed GPT-2" in caplog.text
    write(tmp_path / "meta.pkl", pickle.dumps({"vocab_size": 3, "itos": dict(enumerate("xyz"))}))
    for path in tmp_path, tmp_path / "train.bin":
        data = text(str(path), seq_len=2)
        assert data.tokenizer.decode(targets(data.train) + targets(data.val)) == "yzyx" + "zy"
    write(tmp_path / "val.bin", np.array([2, 3], "<u2").tobytes())
    with pytest.raises(UserError, match="holds the id 3, but the vocabulary has 3"):
        text(str(tmp_path), seq_len=2)


@pytest.mark.parametrize("rewritten", [b"", bytes(11), bytes(400)])
def test_a_bin_file_that_is_written_again_stops_the_run(tmp_path, rewritten):
    file = write(tmp_path / "train.bin", np.arange(200, dtype="<u2").tobytes())
    data = text(file, seq_len=4)
    sent = pickle.dumps(data)  # to a worker that starts later
    os.utime(file, (0, 0))
    assert targets(data.val) == list(range(180, 200))
    write(tmp_path / "train.bin", rewritten)
    for val in data.val, pickle.loads(sent).val:
        with pytest.raises(UserError, match=r"train\.bin changed during the run"):
            val[0]


def test_a_meta_file_that_holds_code_is_refused_and_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write(tmp_path / "train.bin", bytes(400))
    write(tmp_path / "meta.pkl", pickle.dumps({"itos": MakesFolder()}))
    with pytest.raises(UserError, match="not a plain table"):
        text(str(tmp_path))
    assert not (tmp_path / "ran").exists()
