"""The process that copies between a run's folder and its mirror. It imports no torch."""

import contextlib
import fcntl
import io
import json
import os
import posixpath
import signal
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any, NoReturn
from urllib.parse import urlsplit

import fsspec

from isotrain.config.secrets import MASK, masked_text
from isotrain.files import DRAFT, replacing

OWNER = "run-id"  # the first file in a mirror
MANIFESTS = "checkpoints/step-*[0-9]/manifest.json"
LEFT_OUT = ("checkpoints", "wandb", "cluster", "export", "summary.json", ".")
SMALL_BYTES = 2**26
ALWAYS = ("metrics.jsonl", "fingerprints.jsonl", "model.safetensors")
LAST_TRIES = 4


class Refused(Exception):
    """Trying again would not help."""


class Transfer:
    def __init__(self, url: str, folder: Path, run_id: str | None) -> None:
        self.url, self.folder, self.run_id = url, folder, run_id
        self.moved_at = time.monotonic()
        self.ending = threading.Event()
        self._sent: dict[str, int] = {}  # when each file had last changed

    def _look(self) -> set[str]:
        """The names in the mirror, which must be this run's or nobody's."""
        self.store, self.root = fsspec.url_to_fs(self.url, use_listings_cache=False)
        if Path(self.root).is_relative_to(self.folder):
            raise Refused("lies in the run's own folder")
        names = {posixpath.relpath(path, self.root) for path in self.store.find(self.root)}
        names = {name for name in names if not (name.startswith(".") or name.endswith(DRAFT))}
        if names and OWNER not in names:
            raise Refused(f"holds other files ({min(names)}). Name a new or empty place")
        if "summary.json" in names and self.run_id not in (None, self._read(OWNER).decode()):
            raise Refused("holds another run. Give each run a checkpoint.mirror of its own")
        return names

    def config(self) -> None:
        if "summary.json" not in self._look():
            raise Refused("holds no run")
        for name in ("config.yaml", "summary.json"):
            self._get(name)

    def fetch(self) -> bool:
        """The newest manifest comes last, so the mirror is ahead until all is here."""
        names = self._look()
        manifests = sorted(name for name in names if Path(name).match(MANIFESTS))
        ahead = max(manifests, default="") > max(self._manifests(), default="")
        if "summary.json" not in names or not (ahead or self.run_id is None):
            return False
        first = ["config.yaml", "summary.json"]
        others = sorted(n for n in names - {OWNER, *first} if not n.startswith("checkpoints/"))
        for name in first + others:
            self._get(name)
        for manifest in (name for name in manifests if not (self.folder / name).exists()):
            for name in _listed(manifest, self._read(manifest)):
                if name in names and not (self.folder / name).exists():
                    self._get(name)
            self._get(manifest)
        return True

    def follow(self) -> None:
        copied, failures, last_tries = None, 0, LAST_TRIES
        while True:
            ending, manifests = self.ending.is_set(), self._manifests()
            try:
                if ending or manifests != copied:
                    self._push(manifests)
                if ending:
                    return
                copied, failures = manifests, 0
            except Exception as error:
                failures, last_tries = failures + 1, last_tries - ending
                if not last_tries:
                    raise
                if failures == 1 and not ending:
                    print(f"Warning: The mirror {self.explain(error)}.", file=sys.stderr)
            if ending:
                time.sleep(1)
            self.ending.wait(min(2**failures / 4, 60))

    def _manifests(self) -> dict[str, int]:
        found = {}
        for path in self.folder.glob(MANIFESTS):
            with contextlib.suppress(FileNotFoundError):  # pruned just now
                found[str(path.relative_to(self.folder))] = path.stat().st_mtime_ns
        return found

    def _push(self, manifests: dict[str, int]) -> None:
        """The summary is read first and sent last, so it claims nothing that the mirror lacks."""
        summary, there = self._summary(), self._look()
        if "summary.json" not in there:
            self._put(OWNER, str(self.run_id).encode())
        for path in sorted(self.folder.rglob("*")):
            name = str(path.relative_to(self.folder))
            if name.startswith(LEFT_OUT) or name.endswith(DRAFT) or path.is_symlink():
                continue
            if path.is_file() and (name in ALWAYS or path.stat().st_size < SMALL_BYTES):
                self._send(name, there)
        frozen = {f"checkpoints/frozen/{p.name}" for p in self.folder.glob("checkpoints/frozen/*")}
        newest = sorted(manifests, reverse=True)
        whole = [name for name in newest if self._send_checkpoint(name, manifests[name], there)]
        self._put("summary.json", summary)
        self._summary()  # a folder that is being wiped must not take its mirror along
        kept = {posixpath.dirname(name) for name in manifests}
        gone = {n for n in there - frozen if whole and "checkpoints/" < n < whole[0]}
        gone = {name for name in gone if posixpath.dirname(name) not in kept}
        for name in sorted(gone, key=lambda name: not name.endswith(".json")):
            self.store.rm_file(f"{self.root}/{name}")

    def _summary(self) -> bytes:
        content = (self.folder / "summary.json").read_bytes()
        if (
            json.loads(content).get("id") != self.run_id
            or not self.folder.joinpath("config.yaml").exists()
        ):
            raise Refused("was left as it is, since the run's folder has lost its files")
        return content

    def _send_checkpoint(self, manifest: str, changed: int, there: set[str]) -> bool:
        """False if it is damaged, or was pruned before its turn."""
        if manifest in there and self._sent.get(manifest) == changed:
            return True
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context((self.folder / manifest).open("rb"))
                fcntl.flock(file, fcntl.LOCK_SH)  # as `checkpoint.holding` does
                files = _listed(manifest, content := file.read())
                if any((self.folder / name).stat().st_size != size for name, size in files.items()):
                    return False
            except (FileNotFoundError, ValueError, KeyError):
                return False
            if manifest not in there or self._read(manifest) != content:
                for name in files:
                    self._send(name, there)
                self._put(manifest, content)
            self._sent |= {name: (self.folder / name).stat().st_mtime_ns for name in files}
        self._sent[manifest] = changed
        return True

    def _send(self, name: str, there: set[str]) -> None:
        changed = (self.folder / name).stat().st_mtime_ns
        if name not in there or self._sent.get(name) != changed:
            with (self.folder / name).open("rb") as source:
                self._put(name, source)
            self._sent[name] = changed
            there.add(name)

    def _put(self, name: str, source: bytes | IO[bytes]) -> None:
        """Not every store hides a file until it is whole. A manifest vouches for its own files."""
        path = f"{self.root}/{name}"
        vouched = name.startswith("checkpoints/step") and name.endswith(".safetensors")
        with contextlib.suppress(OSError):  # an object store has no folders
            self.store.makedirs(posixpath.dirname(path), exist_ok=True)
        with self.store.open(path if vouched else path + DRAFT, "wb") as target:
            self._copy(io.BytesIO(source) if isinstance(source, bytes) else source, target)
        if not vouched:
            self.store.mv(path + DRAFT, path)

    def _get(self, name: str) -> None:
        with (
            self.store.open(f"{self.root}/{name}", "rb") as source,
            replacing(self.folder / name) as draft,
            draft.open("wb") as target,
        ):
            self._copy(source, target)

    def _read(self, name: str) -> bytes:
        return self.store.cat_file(f"{self.root}/{name}")

    def _copy(self, source: IO[bytes], target: IO[bytes]) -> None:
        while block := source.read(2**23):
            target.write(block)
            self.moved_at = time.monotonic()

    def explain(self, error: Exception) -> str:
        text = str(error) if isinstance(error, Refused) else f"failed ({error!r:.300})"
        return masked_text(text.replace(urlsplit(self.url).password or MASK, MASK))


def _listed(manifest: str, content: bytes) -> dict[str, int]:
    """The size of each of a checkpoint's files, by its name in the run's folder."""
    folder, files = posixpath.dirname(manifest), json.loads(content)["files"]
    return {posixpath.normpath(f"{folder}/{name}"): files[name]["bytes"] for name in files}


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a scheduler sends them to every process
    task, url, folder, patience, run_id = json.loads(sys.stdin.readline())
    transfer = Transfer(url, Path(folder), run_id)

    def end(**answer: Any) -> NoReturn:
        with contextlib.suppress(OSError):
            print(json.dumps(answer), flush=True)
        os._exit(0)  # the store's client may be stuck

    def listen() -> None:
        for _ in sys.stdin:
            transfer.moved_at = time.monotonic()
            transfer.ending.set()
        end()  # the run was killed

    def watch() -> None:
        if task == "follow":
            transfer.ending.wait()
        while time.monotonic() - transfer.moved_at < patience:
            time.sleep(0.2)
        end(error=f"has not answered for {patience:g} seconds")

    for helper in (listen, watch):
        threading.Thread(target=helper, daemon=True).start()
    try:
        end(fetched=getattr(transfer, task)())
    except Exception as error:
        end(error=transfer.explain(error), refused=isinstance(error, Refused))


if __name__ == "__main__":
    main()
