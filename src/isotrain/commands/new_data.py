"""A job on test data alone, so that a run can be used where its training data is not."""

import functools
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from isotrain.config import secrets, targets
from isotrain.errors import UserError
from isotrain.runs.job import Job

if TYPE_CHECKING:
    from isotrain.data import Data


def reads_test_alone(node: dict[str, Any]) -> bool:
    """A reader says so by taking `trained_info`. A plain data set is built on the other path."""
    named = targets.parameters(targets.locate(node, "data"))
    able = "trained_info" in named if "test_path" in named else "path" in named
    return able and bool(node.get("test_path"))


class NewDataJob(Job):
    @functools.cached_property
    def data(self) -> "Data":
        from isotrain.data import Data
        from isotrain.data.base import as_data
        from isotrain.runs.weights import check_same_info
        from isotrain.training.seeds import reseed

        node, info = dict(self.config.data), self.folder.read_json("data.json")["info"]
        named = targets.parameters(targets.locate(node, "data"))
        if "test_path" not in named:
            node["path"] = node.pop("test_path")
        for key in {"val_fraction", "folds", "fold", "split_method", "keep_overlap"} - set(named):
            node.pop(key, None)  # nothing is split
        reseed("data", self.config.seed)
        model = secrets.revealed(self.config.model, "model")
        offered = {"seed": self.config.seed, "model_config": model}
        built = targets.instantiate(node, "data", **offered, trained_info=info)
        if "test_path" in named:
            return built if isinstance(built, Data) else _as_test(as_data(built, 0))
        data = as_data(built, val_fraction=0)
        if data.val is not None:
            raise UserError(f"{node['_target_']} splits its file. Give it a test_path argument.")
        if "trained_info" not in named:
            try:
                check_same_info(info, data.info)
            except UserError as error:
                raise UserError(
                    f"{error} Give {node['_target_']} an argument trained_info=None, which "
                    "receives the run's info."
                ) from None
        return _as_test(data)

    @property
    def offered(self) -> dict[str, Any]:
        from isotrain.runs.weights import offered

        return offered(self.config, self.folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return NewDataJob, tuple(getattr(self, known.name) for known in fields(self))


def _as_test(data: "Data") -> "Data":
    return data if data.test is not None else replace(data, test=data.train)
