import hashlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from isotrain.data import cache
from isotrain.data.cache import DiskArray, cached, digest, write_array
from isotrain.errors import UserError
from tests.harness import FORK


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ISOTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fill(folder):
    return write_array(folder / "tokens", [range(100)], "<u2")


def build_in_a_process(root, killed):
    def build(folder):
        with (root.parent / "builds").open("a") as builds:
            builds.write("x")
        (folder / "half").touch()
        if killed:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.3)  # so that the others arrive meanwhile
        (folder / "half").unlink()
        return fill(folder)

    os.environ["ISOTRAIN_CACHE"] = str(root)
    assert len(DiskArray(cached("key", [], build)[0] / "tokens", "<u2")) == 100


def test_after_a_killed_build_one_of_many_processes_builds_again(root):
    for kills, codes in ([True], [-9]), ([False] * 3, [0] * 3):
        processes = [FORK.Process(target=build_in_a_process, args=(root, kill)) for kill in kills]
        for process in processes:
            process.start()
        for process in processes:
            process.join(60)
        assert [process.exitcode for process in processes] == codes
    assert (root.parent / "builds").read_text() == "xx"


@pytest.mark.parametrize("name", ["tokens", "entry.json"])
def test_a_damaged_entry_is_built_again(name):
    folder, _ = cached("key", [], fill)
    os.truncate(folder / name, 10)
    cached("key", [], fill)
    assert DiskArray(folder / "tokens", "<u2").read(98, 200).tolist() == [98, 99]
    cached("key", [], lambda _: pytest.fail("a whole entry was built again"))


def test_a_file_is_hashed_once_until_it_is_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SETTLED_NS", 0)
    file = tmp_path / "a.txt"
    file.write_text("one")
    first, stat = digest([file]), file.stat()
    with monkeypatch.context() as patch:
        patch.setattr(hashlib, "file_digest", lambda *_: pytest.fail("hashed again"))
        assert digest([file]) == first
    while file.stat().st_ctime_ns == stat.st_ctime_ns:
        file.write_text("two")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))  # as `cp -p` and `rsync` do
    assert digest([file]) != first


def test_no_entry_outlives_an_edit_to_a_reader(tmp_path, monkeypatch):
    shutil.copytree(Path(cache.__file__).parent, copy := tmp_path / "data")
    monkeypatch.setattr(cache, "__file__", str(copy / "cache.py"))
    monkeypatch.setattr(cache, "readers_version", cache.readers_version.__wrapped__)
    cached("a reading", [], lambda _: "old")
    assert cached("a reading", [], lambda _: "new")[1] == "old"
    with (copy / "readers" / "tables.py").open("a") as source:
        source.write("HEADER_WITHIN = 5\n")
    assert cached("a reading", [], lambda _: "new")[1] == "new"


def test_a_file_that_changes_during_the_build_is_not_stored(tmp_path):
    file = tmp_path / "a.txt"
    file.write_text("one")
    with pytest.raises(UserError, match="changed while it was read"):
        cached("key", [file], lambda _: file.write_text("two"))
    file.write_text("one")
    assert cached("key", [file], lambda _: file.read_text())[1] == "one"


def test_a_cache_that_cannot_be_written_says_how_to_move_it(root):
    root.touch()
    with pytest.raises(UserError, match="Set ISOTRAIN_CACHE"):
        cached("key", [], fill)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of resident pages")
def test_pages_that_were_read_do_not_stay_resident(tmp_path):
    write_array(tmp_path / "tokens", [np.ones(2**20, "u1")] * 64, "u1")
    array, before = DiskArray(tmp_path / "tokens", "u1"), psutil.Process().memory_info().rss
    assert sum(array.read(i, i + 1)[0] for i in range(0, 2**26, 2**15)) == 2**11
    assert psutil.Process().memory_info().rss - before < 2**23
