"""The files of a checkpoint: safetensors that are streamed, and the manifest that lists them."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import ZeroError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
READ_BYTES = 2**24  # at a time, which bounds the memory that loading adds


class StoreError(ZeroError):
    """A checkpoint cannot be written, or does not fit what it is loaded into."""


class Damaged(StoreError):
    """A checkpoint is not as it was written."""

    def __init__(self, folder: Path, fault: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {fault}.")


@dataclass(frozen=True)
class Entry:
    """A tensor on its way to a file. Its values are fetched only when their turn comes."""

    key: str
    dtype: str
    shape: Sequence[int]
    fetch: Callable[[], Tensor]


def write_tensors(
    path: Path, entries: list[Entry], metadata: dict[str, str] | None = None
) -> dict[str, Any]:
    """Write and sync a safetensors file, and return its size and checksum.

    safetensors' own writer needs all tensors in host memory at once, and gives no checksum.
    """
    head, entries, size = _layout(entries, metadata)
    digest = hashlib.sha256(head)
    with path.open("wb") as file, ThreadPoolExecutor(1) as hasher:
        file.write(head)
        for entry in entries:
            data = raw_bytes(entry.fetch())
            hashed = hasher.submit(digest.update, data)
            file.write(data)
            hashed.result()
            data.release()
        file.flush()
        os.fsync(file.fileno())
    return {"bytes": size, "sha256": digest.hexdigest()}


def measure(entries: list[Entry]) -> dict[str, Any]:
    """What `write_tensors` would return."""
    head, entries, size = _layout(entries, None)
    digest = hashlib.sha256(head)
    for entry in entries:
        digest.update(raw_bytes(entry.fetch()))
    return {"bytes": size, "sha256": digest.hexdigest()}


def is_intact(path: Path, record: dict[str, Any]) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == record["sha256"]


def _layout(
    entries: list[Entry], metadata: dict[str, str] | None
) -> tuple[bytes, list[Entry], int]:
    """A file's header, its tensors in order, and its size."""
    # Widest first, so that every tensor is aligned.
    entries = sorted(entries, key=lambda entry: -DTYPES[entry.dtype].itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for entry in entries:
        start, end = end, end + math.prod(entry.shape) * DTYPES[entry.dtype].itemsize
        header[entry.key] = {
            "dtype": entry.dtype,
            "shape": list(entry.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    return head, entries, len(head) + end


def raw_bytes(tensor: Tensor) -> memoryview:
    dense = tensor.detach().cpu().resolve_conj().contiguous()
    # Not `view(-1)`: a single element counts as contiguous whatever its stride.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data


def sync_folder(folder: Path) -> None:
    """Make the names in a folder, and so a rename, survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    content = {"format_version": FORMAT_VERSION, **content}
    with (folder / MANIFEST).open("w", encoding="utf-8") as file:
        file.write(json.dumps({**content, "sha256": _checksum(content)}) + "\n")
        file.flush()
        os.fsync(file.fileno())


def _checksum(content: dict[str, Any]) -> str:
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest, if it is intact and every file that it lists has the right size."""
    if not folder.is_dir():
        raise StoreError(f"There is no checkpoint folder {folder}.")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format_version"]
        # Before the checksum, which a later format may compute in another way.
        if version > FORMAT_VERSION:
            raise StoreError(
                f"The checkpoint {folder} has format version {version}, which is newer than "
                f"version {FORMAT_VERSION} that this release reads. Open it with a newer release."
            )
        checksum = manifest.pop("sha256")
    except FileNotFoundError:
        raise Damaged(folder, f"{MANIFEST} is missing") from None
    except (ValueError, KeyError, TypeError):
        raise Damaged(folder, f"{MANIFEST} is not a readable manifest") from None
    if checksum != _checksum(manifest):
        raise Damaged(folder, f"{MANIFEST} fails its checksum")
    for name, record in manifest["files"].items():
        if not (folder / name).is_file():
            raise Damaged(folder, f"{name} is missing")
        if (size := (folder / name).stat().st_size) != record["bytes"]:
            raise Damaged(folder, f"{name} has {size} bytes where {record['bytes']} were written")
    return manifest


def verify(folder: Path, rank: int = 0, world_size: int = 1) -> None:
    """Check the manifest, and the checksums of this rank's part of the files."""

    def check(name: str) -> None:
        if not is_intact(folder / name, files[name]):
            raise Damaged(folder, f"{name} fails its checksum")

    files = read_manifest(folder)["files"]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, list(files)[rank::world_size]))


class Reader:
    """Reads any range of a stored tensor, whatever pieces it was written in."""

    def __init__(self, source: Path) -> None:
        """`source` is a checkpoint folder, or one safetensors file of weights."""
        self.source = source
        self._starts: dict[str, dict[str, int]] = {}  # of each file's tensors, in bytes
        self._folder = source.parent if source.is_file() else source
        self.manifest = self._describe_file() if source.is_file() else read_manifest(source)
        self.tensors: dict[str, Any] = self.manifest["tensors"]

    def _describe_file(self) -> dict[str, Any]:
        try:
            file = safe_open(self.source, "pt", backend="pread")
        except SafetensorError as error:
            raise StoreError(f"{self.source} is not a whole safetensors file ({error}).") from None
        tensors = {}
        for key in file.offset_keys():
            dtype, shape = file.get_slice(key).get_dtype(), file.get_slice(key).get_shape()
            pieces = [[self.source.name, 0, math.prod(shape)]]
            tensors[key] = {"dtype": dtype, "shape": shape, "pieces": pieces}
        return {"tensors": tensors, "model": {key: {"$tensor": key} for key in tensors}}

    def _read(self, name: str, key: str, first: int, count: int) -> Tensor:
        """safetensors maps a whole file, which fails beyond the memory, or reads a whole tensor."""
        values = torch.empty(count, dtype=self.dtype(key), device="cpu")
        with (self._folder / name).open("rb") as file:
            if name not in self._starts:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                header.pop("__metadata__", None)
                self._starts[name] = {k: file.tell() + header[k]["data_offsets"][0] for k in header}
            file.seek(self._starts[name][key] + first * values.itemsize)
            if file.readinto(raw_bytes(values)) != values.nbytes:
                raise Damaged(self.source, f"{name} ends within {key}")
        return values

    def dtype(self, key: str) -> torch.dtype:
        return DTYPES[self.tensors[key]["dtype"]]

    @torch.no_grad()
    def fill(self, key: str, target: Tensor, offset: int = 0) -> Tensor:
        """Copy the elements from `offset` on into `target`, in its logical order."""
        dense = target if target.is_contiguous() else target.contiguous()
        flat, stride = dense.view(-1), READ_BYTES // self.dtype(key).itemsize
        for name, start, length in self.tensors[key]["pieces"]:
            last = min(start + length, offset + target.numel())
            for first in range(max(start, offset), last, stride):
                count = min(stride, last - first)
                flat[first - offset :][:count].copy_(self._read(name, key, first - start, count))
        return target if dense is target else target.copy_(dense)

    def whole(self, key: str) -> Tensor:
        shape = self.tensors[key]["shape"]
        return self.fill(key, torch.empty(shape, dtype=self.dtype(key), device="cpu"))
