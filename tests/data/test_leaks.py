"""Validation is never trained on, and an edit to the data never passes for the same data."""

import json
import random
import shutil

import pytest
import torch

from isotrain.data import Data, as_data, inputs, read_records
from isotrain.data.images import images
from isotrain.data.labelled import labelled
from isotrain.data.node import from_node, sources_of, uses_own_alphabet
from isotrain.data.pairs import pairs
from isotrain.errors import UserError
from tests.data.files import jsonl, notes, numbers_in, pictures, write


def sides(data):
    return set(numbers_in(data.train)), set(numbers_in(data.val))


def test_copies_of_a_record_stay_on_one_side_in_any_format(tmp_path):
    table = "label,text\n" + "".join(f"{['ham', 'spam'][n % 2]},note {n}\n" for n in range(300))
    root = write(tmp_path, {"a.jsonl": notes(0, 300), "a (1).csv": table})
    for options in {}, {"folds": 3, "fold": 1}:
        train, val = sides(labelled(root, **options))
        assert train.isdisjoint(val) and len(train | val) == 300
        assert len(val) == pytest.approx(300 / options.get("folds", 10), rel=0.4)


@pytest.mark.parametrize("options", [{}, {"folds": 4, "fold": 2}])
def test_a_record_keeps_its_side_wherever_others_are_added(tmp_path, options):
    train, val = sides(labelled(write(tmp_path, {"a.jsonl": notes(0, 200)}), **options))
    lines = notes(0, 260).splitlines(keepends=True)
    random.Random(0).shuffle(lines)
    grown = sides(labelled(write(tmp_path, {"a.jsonl": "".join(lines)}), **options))
    assert train < grown[0] and val < grown[1]


def test_the_held_out_records_are_the_same_for_every_tokenizer_and_release(tmp_path):
    root = write(tmp_path, {"a.jsonl": notes(0, 40)})
    for tokenizer in "bytes", "characters":
        assert labelled(root, tokenizer=tokenizer).val.indices == [4, 18, 21, 31]
    assert as_data(list(range(40))).val.indices == [4, 19, 24, 34]


@pytest.mark.parametrize("val_fraction", [0.001, 0.999])
def test_neither_side_is_empty_if_two_records_differ(tmp_path, val_fraction):
    root = write(tmp_path, {"a.jsonl": notes(0, 2) * 5})
    assert sorted(map(len, sides(labelled(root, val_fraction=val_fraction)))) == [1, 1]
    write(tmp_path, {"a.jsonl": jsonl([{"prompt": "a", "response": "b"}] * 5)})
    with pytest.raises(UserError, match="all the same"):
        pairs(root, val_fraction=val_fraction)


@pytest.mark.parametrize("role", ["val", "test"])
def test_a_given_split_is_left_out_of_training(tmp_path, role, caplog):
    caplog.set_level("INFO", "isotrain")
    root = write(tmp_path, {"all.jsonl": notes(0, 10), f"{role}.jsonl": notes(7, 5)})
    data, kept = (labelled(root, val_fraction=0, keep_overlap=keep) for keep in (False, True))
    assert numbers_in(data.train) == list(range(7)) and len(getattr(data, role)) == 5
    assert caplog.text.count("Left out 3 of 10") == 1
    assert len(kept.train) == 10 and kept.fingerprint != data.fingerprint
    with pytest.raises(UserError, match=r"none is left.*keep_overlap=true"):
        labelled(f"{root}/all.jsonl", **{f"{role}_path": f"{root}/all.jsonl"})


def test_copies_of_an_image_stay_on_one_side_and_out_of_training(tmp_path):
    def contents(part):
        return {file.read_bytes() for file, _ in part.samples}

    files = pictures(*"abcdefghij")
    root = write(tmp_path / "a", files | {n.replace("/", "/copy "): b for n, b in files.items()})
    data = images(root, size=2, val_fraction=0.3)
    assert contents(data.train).isdisjoint(contents(data.val)) and len(data.val) % 2 == 0
    given = write(tmp_path / "b", {"a/other name.ppm": files["a/0.ppm"]})
    for key in "val_path", "test_path":
        left = contents(images(root, size=2, val_fraction=0, **{key: given}).train)
        assert left == set(files.values()) - {files["a/0.ppm"]}


def test_appending_to_a_users_data_set_moves_no_sample():
    first = as_data(list(range(95)))
    for count in 96, 100, 1000:
        grown = as_data(list(range(count)))
        assert [n for n in grown.val if n < 95] == list(first.val)
    assert len(grown.val) == 100 and {n % 10 for n in grown.val} == set(range(10))


def counted(count=0, first=0, **_):
    return list(range(first, first + count))


def origin(target="counted", **arguments):
    return from_node({"_target_": f"{__name__}.{target}", **arguments}, seed=0).origin


def stored(*target, **arguments):
    return json.loads(json.dumps(origin(*target, **arguments).stored()))


@pytest.mark.parametrize(
    ("then", "now", "leaks"),
    [
        ({}, {"count": 60}, False),
        ({}, {"count": 49, "first": 1}, True),
        ({}, {"val_fraction": 0.05}, False),
        ({}, {"val_fraction": 0.2}, True),
        ({"val_fraction": 0}, {"val_fraction": 0.1}, True),
        ({"split_method": "shuffled"}, {}, False),
        ({"split_method": "shuffled"}, {"count": 51}, True),
        ({"split_method": "shuffled"}, {"count": 51, "val_fraction": 0}, False),
        ({"split_method": "shuffled"}, {"split_method": "stable"}, True),
    ],
)
def test_a_branch_is_refused_where_it_would_validate_on_what_was_learnt(then, now, leaks):
    then, now = {"count": 50} | then, {"count": 50} | then | now
    parent, branch = (from_node({"_target_": f"{__name__}.counted"} | k, 0) for k in (then, now))
    assert bool(set(parent.train) & set(branch.val or ())) == leaks
    if leaks:
        with pytest.raises(UserError, match="would validate on samples that its parent trained"):
            branch.origin.check_unseen(stored(**then))
    else:
        branch.origin.check_unseen(stored(**then))


def from_table(name):
    rows = [record.number("x") for record in read_records(f"{name}.csv", ["x"])]
    return torch.tensor(rows)


def declared(path):
    return Data([1], fingerprint="mine")


@pytest.mark.parametrize("named", ["a/1.npy", "a", "a/*.npy", {"deep": ["a/1.npy"]}])
@pytest.mark.parametrize("most_listed", [1, 9])
def test_the_files_that_arguments_name_may_move_but_not_change(
    tmp_path, monkeypatch, named, most_listed
):
    monkeypatch.setattr(inputs, "MOST_LISTED", most_listed)
    write(tmp_path / "here", {"a/1.npy": "one", "a/2.npy": "two"})
    monkeypatch.chdir(tmp_path / "here")
    then = stored(count=5, source=named)
    monkeypatch.chdir(shutil.move(tmp_path / "here", tmp_path / "there"))
    write(
        tmp_path / "there", {"a/.DS_Store": "", "a/run/config.yaml": "", "a/run/summary.json": ""}
    )
    assert origin(count=5, source=named).changed_files(then) == []
    write(tmp_path / "there", {"a/1.npy": "eno"})
    [changed] = origin(count=5, source=named).changed_files(then)
    assert changed.endswith(("a/1.npy", str(named)))


def test_the_files_that_our_readers_open_are_hashed_and_no_others(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"t.csv": "x\n1\n2\n", "cache/a": "a", "new.csv": "x"}))
    assert list(stored("from_table", name="t")["files"]) == [str(tmp_path / "t.csv")]
    assert not stored(count=5, root=".", glue="/", cache_dir="cache", test_path="new.csv")["files"]
    assert not stored("declared", path="t.csv")["files"]


def test_only_a_mixture_has_sources():
    node = {"_target_": "mine.Data", "sources": {"a": {"tokenizer": "characters"}}}
    assert sources_of(node) == {} and not uses_own_alphabet(node)
    assert uses_own_alphabet(node | {"_target_": "isotrain.data.mix.mix"})
