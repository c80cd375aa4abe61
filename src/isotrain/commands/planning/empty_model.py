"""The model without its weights, and a cache of what was measured on it."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from isotrain import build
from isotrain.commands.planning import trace as tracing
from isotrain.commands.planning.trace import Moment, Trace, brief
from isotrain.config import notebook
from isotrain.errors import UserError
from isotrain.runs.job import Job
from isotrain.training.contract import hook
from isotrain.training.initialise import CannotStartEmpty, initialiser
from isotrain.zero.torch_internals import parameter_slots

log = logging.getLogger(__name__)


class EmptyModel:
    def __init__(self, job: Job) -> None:
        self.job = job
        try:
            self.model = build.model(job.config, job.injected_kwargs, empty=True)
        except UserError:
            raise
        except Exception as error:  # a real fault shows again when the model is built whole
            log.info(f"The model must be built whole, as it reads its weights: {brief(error)}")
            self.model = build.model(job.config, job.injected_kwargs)
        if not isinstance(self.model, nn.Module):
            raise UserError(f"model._target_={job.config.model['_target_']} is not an nn.Module.")
        self.can_be_filled = _can_be_filled(self.model)  # before any rule freezes a part
        self.failure: str | None = None  # why it could not be traced
        self.traces: dict[tuple[int, bool], Trace | None] = {}
        self._identity = self._identify()

    def trace(self, size: int, recompute: bool) -> Trace | None:
        if (size, recompute) not in self.traces:
            found = self._cached(tracing.trace, size, recompute)
            if isinstance(found, str):
                self.failure, self.traces[size, recompute] = found, None
            else:
                self.traces[size, recompute] = Trace([Moment(*m) for m in found[0]], *found[1:])
        return self.traces[size, recompute]

    @property
    def left_out(self) -> str | None:
        """Why the traces lack the evaluation pass, if they do."""
        return next((found.left_out for found in self.traces.values() if found), None)

    @functools.cached_property
    def survey(self) -> tuple[float, str | None]:
        """The FLOPs of a sample's forward pass, and why the micro-batch size must stay, if so."""
        found = self._cached(tracing.survey)
        if isinstance(found, str):
            return 2 * sum(p.numel() for p in self.model.parameters()), "it cannot be traced"
        declared = getattr(self.model, "couples_samples", False)
        return found[0], "samples that interact" if declared else found[1]

    @functools.cached_property
    def _extremes(self) -> list[Any]:
        return tracing.extremes(self.job)

    def _cached(self, measure: Callable[..., Any], *arguments: Any) -> Any:
        """What `measure` returns, or as a string why it failed."""
        name = hashlib.sha256(repr([self._identity, arguments]).encode()).hexdigest()[:32]
        root = Path(os.environ.get("ISOTRAIN_CACHE") or "~/.cache/isotrain").expanduser()
        file = root / "plans" / f"{name}.json"
        with contextlib.suppress(OSError, ValueError):  # missing, or cut short
            return json.loads(file.read_text())
        pair = self._extremes
        try:
            found = measure(self.job, self.model, pair, *arguments)
        except UserError:
            raise
        except Exception as error:
            return brief(error)
        with contextlib.suppress(OSError):  # without a cache it is only slower
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(found))
        return found

    def _identify(self) -> str:
        """All that decides a trace: the config, the data, the model as built, and the code."""
        job, config = self.job, self.job.config
        facts: list[Any] = [config.model, config.param_groups, config.precision, job.device]
        facts += [config.sharding.blocks, config.data, job.data.fingerprint, torch.__version__]
        facts += [config.exact, config.trainer.phases]
        facts.append(hook(self.model, "batch_loss") and config.trainer.batch_size)
        facts.append(os.environ.get(notebook.VARIABLE))  # such code has no file, and no date
        for module in self.model.modules():
            facts += [v for v in vars(module).values() if isinstance(v, int | float | str)]
            facts += [t.shape for t in parameter_slots(module).values() if isinstance(t, Tensor)]
        packages = {type(module).__module__ for module in self.model.modules()}
        own = {name.partition(".")[0] for name in packages} - {"torch"}
        for name, code in sorted(sys.modules.copy().items()):
            file = getattr(code, "__dict__", {}).get("__file__") or ""
            helper = file.startswith(os.getcwd()) and not file.startswith(sys.prefix)
            helper = helper and not name.startswith(("isotrain", "__"))
            measures = name.startswith((f"{__package__}.", "isotrain.training."))
            if (name in packages or name in own or helper or measures) and os.path.isfile(file):
                facts.append((file, os.stat(file).st_mtime_ns))
        return repr(facts)


def _can_be_filled(model: nn.Module) -> bool:
    """Whether stage 3 can give it its first weights one module at a time."""
    try:
        initialiser(model, seed=0)
    except CannotStartEmpty:
        return False
    return any(p.is_meta for p in model.parameters())
