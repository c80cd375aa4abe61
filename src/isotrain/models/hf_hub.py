"""A Hugging Face model's files: in a folder, or on the hub at one revision."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from isotrain.errors import UserError, require, suggest

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class Source:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = os.path.expanduser(name), revision
        self.is_folder = os.path.isdir(self.name)
        if Path(self.name, "summary.json").exists() and not Path(self.name, "config.json").exists():
            raise UserError(f"model.name={name} is a run. Start from it with init_from={name}.")

    def config(self, dropout: float | None = None, changes: dict[str, Any] | None = None) -> Any:
        name, auto = self.name, require("transformers", "hf").AutoConfig
        try:
            config = auto.from_pretrained(name, revision=self.revision, trust_remote_code=False)
        except (OSError, ValueError) as error:
            from huggingface_hub.errors import LocalEntryNotFoundError

            if isinstance(error.__cause__, LocalEntryNotFoundError):
                raise self._unreachable("config") from None
            raise UserError(
                f"model.name={name} is neither a folder with a usable config.json nor a model that "
                f"the Hugging Face hub gave us: {str(error).splitlines()[0]}"
            ) from None
        if getattr(config, "quantization_config", None):
            raise UserError(f"{name} is quantised. Name its original, and see model.quantize.")
        for part in (config, config.get_text_config()) if dropout is not None else ():
            for key, value in part.to_dict().items():
                if re.search("dropout|pdrop|layerdrop", key) and type(value) in (int, float):
                    setattr(part, key, float(dropout or 0))
        for key, value in (changes or {}).items():
            if not hasattr(config, key):
                hint = suggest(key, vars(config))
                raise UserError(f"The config of {name} has no '{key}'. {hint}")
            setattr(config, key, value)
        return config

    def file(self, filename: str) -> str | None:
        """Its path, after any download. None if there is none, or the hub cannot be asked."""
        from transformers.utils import cached_file

        optional = {"_raise_exceptions_for_missing_entries": False}
        try:
            return cached_file(self.name, filename, revision=self.revision, **optional)
        except OSError as error:
            reason = str(error).splitlines()[0]
            raise UserError(f"Cannot get {filename} of {self.name}: {reason}") from None

    def weight_files(self) -> list[str]:
        from huggingface_hub import try_to_load_from_cache as in_cache

        for whole in _WEIGHTS:
            if path := self.file(whole):
                return [path]
            if index := self.file(f"{whole}.index.json"):
                parts = sorted(set(json.loads(Path(index).read_text())["weight_map"].values()))
                if all(paths := [self.file(part) or "" for part in parts]):
                    return paths
                if not self.is_folder:
                    raise self._unreachable("weights")
        # The cache also remembers that the hub denied having a file.
        if self.is_folder or in_cache(self.name, _WEIGHTS[0], revision=self.revision):
            raise UserError(f"{self.name} has no {' or '.join(_WEIGHTS)}, or lacks a part of it.")
        raise self._unreachable("weights")

    def fetch(self, weights: bool) -> str | None:
        """Bring all that a run reads into the cache. Returns the commit that it is of."""
        from transformers import AutoTokenizer
        from transformers.utils.hub import extract_commit_hash

        self.config()
        self.revision = extract_commit_hash(self.file("config.json"), None) or self.revision
        self.file("generation_config.json")
        with contextlib.suppress(OSError, ValueError):  # the data says so, if it needs one
            AutoTokenizer.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=False
            )
        if weights:
            self.weight_files()
        return self.revision

    def _unreachable(self, what: str) -> UserError:
        revision = f" --revision {self.revision}" if self.revision else ""
        return UserError(
            f"model.name={self.name} is no folder, the cache lacks its {what}, and this machine "
            "cannot reach the Hugging Face hub. On one with a network and the same HF_HOME, run: "
            f"hf download {self.name}{revision}"
        )
