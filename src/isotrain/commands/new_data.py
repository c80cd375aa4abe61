"""A job on test data alone, so that a run can be used where its training data is not."""

import functools
from dataclasses import replace
from typing import Any

from isotrain.config import secrets, targets
from isotrain.data import Data
from isotrain.data.base import as_data
from isotrain.errors import UserError
from isotrain.runs.job import Job
from isotrain.runs.weights import injected_kwargs
from isotrain.training.seeds import reseed


def reads_test_alone(node: dict[str, Any]) -> bool:
    """A reader says so by taking `trained_info`. A plain data set is built on the other path."""
    named = targets.parameters(targets.locate(node, "data"))
    able = "trained_info" in named if "test_path" in named else "path" in named
    return able and bool(node.get("test_path"))


class NewDataJob(Job):
    @functools.cached_property
    def data(self) -> Data:
        node, info = dict(self.config.data), self.folder.read_json("data.json")["info"]
        named = targets.parameters(targets.locate(node, "data"))
        if "test_path" not in named:
            node["path"] = node.pop("test_path")
        for key in {"val_fraction", "folds", "fold", "split_method", "keep_overlap"} - set(named):
            node.pop(key, None)  # nothing is split
        reseed("data", self.config.seed)
        model = secrets.revealed(self.config.model, "model")
        known = {"seed": self.config.seed, "model_config": model, "trained_info": info}
        built = targets.instantiate(node, "data", **known)
        if "test_path" in named and isinstance(built, Data):
            return built
        data = as_data(built, val_fraction=0)
        if data.test is None and data.val is not None:
            raise UserError(f"{node['_target_']} splits its file. Give it a test_path argument.")
        if "trained_info" not in named and data.info != info:
            raise UserError(
                f"{node['_target_']} derives other `info` from this file than the run had. Give it "
                "an argument trained_info=None, which receives the run's."
            )
        return data if data.test is not None else replace(data, test=data.train)

    @property
    def injected_kwargs(self) -> dict[str, Any]:
        return injected_kwargs(self.config, self.folder)
