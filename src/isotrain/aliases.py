"""Import paths and names of earlier releases. Users' programs rely on them; the project does not.

When you move or rename something that was released, add it to `ALIASES`.
"""

import importlib
import importlib.machinery
import pkgutil
import sys
from types import ModuleType
from typing import Any

# Old module: the modules that have its names now, and `old=module:new` for a name that changed.
# All paths are within this package.
ALIASES = {
    "average": "training.ema Average=training.ema:EMA",
    "batches": "training.batches",
    "buffers": "training.buffers kept=training.buffers:on_copies",
    "cli": "parser=commands:command_parser train=commands.hydra_app:main "
    "resume=commands.train:resume",
    "compose": "config.compose config.overrides mend=config.overrides:quote_paths "
    "amend=config.saved:apply_overrides",
    "config": "config.schema",
    "data.files": "data.readers.files",
    "data.records": "data.readers.records",
    "hardware": "launch.hardware",
    "hydra_app": "commands.hydra_app",
    "initialise": "training.initialise",
    "jobs": "runs.job commands.resolve commands.train complete=runs.job:prepare",
    "launch": "launch.signals launch.processes launch.failures launch.workers",
    "passes": "training.passes training.update checked=training.contract:check_outputs",
    "planning": "commands.planning",
    "planning.choose": "commands.planning.choose settle=commands.planning.choose:resolve_auto",
    "planning.estimate": "commands.planning.estimate",
    "planning.limit": "commands.planning.limit",
    "planning.meter": "commands.planning.meter storage=zero.torch_internals:storage_id",
    "planning.optimizers": "commands.planning.optimizers",
    "planning.peaks": "commands.planning.peaks",
    "planning.report": "commands.planning.report imagine=commands.planning.report:planned_job",
    "planning.subject": "Subject=commands.planning.empty_model:EmptyModel",
    "planning.trace": "commands.planning.trace",
    "precision": "training.precision",
    "ranks": "launch.ranks",
    "results": "commands.results",
    "resume": "runs.resume",
    "run_folder": "runs.folder provenance=runs.provenance:provenance",
    "schema": "config.parsing",
    "seeds": "training.seeds",
    "sharding.blocks": "training.blocks",
    "slurm": "commands.slurm",
    "sweeping": "commands.sweeping",
    "sweeping.plots": "commands.sweeping.plots",
    "sweeping.processes": "commands.sweeping.processes",
    "sweeping.report": "commands.sweeping.report",
    "sweeping.runner": "commands.sweeping.runner",
    "sweeping.search": "commands.sweeping.search "
    "lessons=commands.sweeping.search:trials_to_wait_for",
    "sweeping.snapshot": "commands.sweeping.snapshot",
    "sweeping.space": "commands.sweeping.space",
    "sweeping.sweep": "commands.sweeping.sweep commands.sweeping.trial",
    "targets": "config.targets launch.processes",
    "tracking.console": "launch.console tracking.progress",
    "verify": "commands.verify",
    "verify.compare": "commands.verify.compare commands.verify.layout",
    "verify.plain": "commands.verify.plain",
    "zero.store_files": "zero.store.files",
    "zero.store_restore": "zero.store.restore",
    "zero.store_share": "zero.store.share",
}
_PREFIX = f"{__package__}."


class _Finder:
    """Gives each old module a `__getattr__`, and makes up the module if its file is gone."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if not name.startswith(_PREFIX) or name.removeprefix(_PREFIX) not in ALIASES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        # A folder that holds only a stale __pycache__ would pass for a namespace package.
        if spec is None or spec.origin is None:
            return importlib.machinery.ModuleSpec(name, _Moved(), is_package=True)  # type: ignore[arg-type]
        if type(spec.loader) is importlib.machinery.SourceFileLoader:
            spec.loader = _StillThere(name, spec.origin)
        return spec


class _Moved:
    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        module.__doc__ = f"An old path. Now: {ALIASES[module.__name__.removeprefix(_PREFIX)]}"
        _forward_names(module, star=True)


class _StillThere(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _forward_names(module, star=False)


def _forward_names(module: ModuleType, star: bool) -> None:
    old = module.__name__.removeprefix(_PREFIX)
    entries = ALIASES[old].split()
    renamed = dict(entry.split("=") for entry in entries if "=" in entry)
    homes = [_PREFIX + entry for entry in entries if "=" not in entry]

    def find(name: str) -> Any:
        if name in renamed:
            return pkgutil.resolve_name(_PREFIX + renamed[name])
        if name == "__all__" and star:
            names = [known for home in homes for known in vars(importlib.import_module(home))]
            return [known for known in [*names, *renamed] if not known.startswith("_")]
        # `from package import module` asks here first, and must not load the others for it.
        children = [child.name for child in pkgutil.iter_modules(vars(module).get("__path__", []))]
        if not (name.startswith("__") or name in children or f"{old}.{name}" in ALIASES):
            for home in map(importlib.import_module, homes):
                if hasattr(home, name):
                    return getattr(home, name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = find


def install() -> None:
    sys.meta_path.insert(0, _Finder())
