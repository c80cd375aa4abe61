"""The typed schema of conf/train.yaml and the checks across its keys. Imports no torch.

Defaults live in the YAML. A field has one here too if a fork's own train.yaml may lack it. What
it means to a stored run that lacks it is in runs/migrate.py.
"""

import dataclasses
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from isotrain.config.parsing import parse
from isotrain.config.secrets import masked, revealed
from isotrain.errors import UserError

Node = dict[str, Any]  # a `_target_` and its arguments, checked against its signature

Count = Annotated[int, "a whole number, 1 or more", Field(ge=1, strict=True)]
Natural = Annotated[int, "a whole number, 0 or more", Field(ge=0, strict=True)]
Positive = Annotated[int | float, "a number above 0", Field(gt=0, lt=float("inf"))]
Share = Annotated[int | float, "a number from 0 to 1", Field(ge=0, le=1)]
_SIZE = r"(?i)^(0*[1-9]\d*(\.\d+)?|0+\.0*[1-9]\d*) ?([KMGT]i?)?B$"
Size = Annotated[str, "a size such as 16MiB", Field(pattern=_SIZE)] | Count
if TYPE_CHECKING:
    CountOrAuto = int  # a job's config has the number that `auto` stands for
else:
    CountOrAuto = Literal["auto"] | Count

GROUPS: tuple[str, ...] = (
    "model",
    "data",
    "optimizer",
    "scheduler",
    "sharding",
    "logger",
    "cluster",
)
GROUPS += (RECIPES := ("experiment", "debug"))  # their files set keys anywhere in the config
LENGTH_KEYS = ("trainer.max_steps", "trainer.epochs", "trainer.max_tokens")
# The names under which a scheduler is offered the run's length.
LENGTHS = ("total_steps", "T_max", "num_training_steps")

# Everything else is the experiment, and a resume refuses to change it.
NOT_THE_EXPERIMENT = (
    # The layout.
    "device",
    "num_processes",
    "num_threads",
    "memory_limit",
    "timeout",
    "max_restarts",
    "cluster.*",
    "sharding.*",
    "trainer.micro_batch_size",
    "trainer.activation_checkpointing",
    "trainer.compile",
    "trainer.loader_workers",
    # Reporting and saving.
    "logger.*",
    "checkpoint.*",
    "trainer.log_every",
    "trainer.eval_*",
    "trainer.sample_*",
    "trainer.watch_every",
    "trainer.detect_anomaly",
    "trainer.pause_at",
    "trainer.profile",
    "optimized_metric",
    # Paths. The data's content is compared instead.
    "run_dir",
    "data.*path",
    "data.*encoding",
    # Other ways to write keys that are compared.
    "choices.*",
    "interpolations.*",
    "model._lr_",
    "trainer.epochs",
    "trainer.max_tokens",
    "trainer.batch_size_per_process",
)
# Yet these are the experiment when evaluations steer it: with patience or a plateau schedule.
STEERING = ("trainer.eval_*", "checkpoint.monitor", "checkpoint.mode")


@dataclass
class PhaseConfig:
    name: Annotated[str, "a name without a '/'", Field(pattern="^[^/]+$")]
    match: str | list[str]
    repeat: Count = 1
    # Keys over those of the run's node. With a `_target_`, a node in its place.
    optimizer: Node = field(default_factory=dict)
    scheduler: Node = field(default_factory=dict)

    @property
    def patterns(self) -> list[str]:
        return [self.match] if isinstance(self.match, str) else self.match

    def matches(self, parameter: str) -> bool:
        return any(names(pattern, parameter) for pattern in self.patterns)


def names(pattern: str, parameter: str) -> bool:
    """Whether a shell-style pattern names this parameter, itself or through a module above it."""
    return fnmatchcase(parameter, pattern) or fnmatchcase(parameter, f"{pattern}.*")


@dataclass
class TrainerConfig:
    max_steps: Count
    epochs: Positive | None
    batch_size: Count
    batch_size_per_process: Count | None
    clip_grad_norm: Positive | None
    ema_decay: Share | None
    micro_batch_size: CountOrAuto
    activation_checkpointing: bool
    compile: bool
    loader_workers: Natural
    log_every: Count
    eval_every: Count
    profile: bool
    max_tokens: Positive | None = None
    patience: Count | None = None
    ema_warmup: bool = False
    skip_batches: int = 0
    eval_samples: Count | None = None
    eval_first: bool = False
    sample_tokens: Natural = 0
    sample_prompt: Annotated[str, "some text", Field(min_length=1)] = "\n"
    watch_every: Count | None = None
    pause_at: Count | None = None
    smoke_test: bool = False
    overfit: bool = False
    detect_anomaly: bool = False
    drop_last: bool = False
    sampling: Literal["auto", "uniform", "weighted", "balanced", "weighted_if_any"] = "auto"
    kinds_by_shape: bool = False
    sort_by_length: bool = True
    eval_every_epochs: Positive | None = None
    skip_samples: dict[str, int] = field(default_factory=dict)
    phases: list[PhaseConfig] = field(default_factory=list)


@dataclass
class CheckpointConfig:
    every: Count
    keep: Count
    grace_period: Positive
    keep_every: Count | None = None
    monitor: str = "val/loss"
    mode: Literal["min", "max", "auto"] = "auto"
    background: bool = False
    every_minutes: Positive | None = 30
    mirror: str | None = None


@dataclass
class ShardingConfig:
    strategy: Literal["ddp", "zero", "fsdp", "auto"]
    stage: Literal[1, 2, 3] | None = None
    chunk_size: Literal["auto"] | Size | None = None
    offload: bool | None = None
    blocks: list[str] | None = None
    group_size: Count | None = None
    overlap: bool = False


@dataclass
class LoggerConfig:
    """The fields are wandb's settings."""

    backend: Literal["wandb", "none"] = "none"
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)
    id: str | None = None
    artifacts: bool = False
    # The node's other keys: further loggers by name, and further arguments of `wandb.init`. If
    # the node is itself a `_target_`, all of it.
    others: dict[str, Any] = field(default_factory=dict)

    @property
    def nodes(self) -> dict[str, Node]:
        """The loggers that are `_target_`s, by their keys in the config."""
        if "_target_" in self.others:
            return {"logger": self.others}
        nested = {name: node for name, node in self.others.items() if isinstance(node, dict)}
        return {f"logger.{name}": node for name, node in nested.items() if "_target_" in node}

    @property
    def wandb_arguments(self) -> dict[str, Any]:
        """Those without a field."""
        others = {} if "_target_" in self.others else self.others
        own = {key: value for key, value in others.items() if f"logger.{key}" not in self.nodes}
        return revealed(own, "logger")


@dataclass
class ClusterConfig:
    executor: Literal["none", "slurm", "local"] = "none"
    nodes: Count = 1
    gpus_per_node: Natural = 0
    cpus_per_task: Count | None = None
    time: Annotated[int, "whole minutes, 1 or more", Field(ge=1, strict=True)] = 60
    partition: str | None = None
    requeues: Natural = 5
    wait: bool = False
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Config:
    seed: Annotated[int, "a whole number", Field(strict=True)]
    precision: Literal["fp32", "bf16", "fp16", "bf16_weights"]
    init_from: str | None
    param_groups: list[Node]
    lr_scaling: Literal["none", "linear", "sqrt"]
    lr_base_batch_size: Count | None
    device: Literal["auto", "cpu", "cuda", "mps"]
    num_processes: Literal["auto"] | Count
    memory_limit: Size | None
    timeout: Positive
    run_dir: str | None
    trainer: TrainerConfig
    checkpoint: CheckpointConfig
    model: Node
    data: Node
    optimizer: Node
    scheduler: Node
    sharding: ShardingConfig
    logger: LoggerConfig
    choices: dict[str, str | None]  # the option that each group was composed from
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    loop: str = "isotrain.trainer.train"
    project: dict[str, Any] = field(default_factory=dict)
    max_restarts: Natural = 3
    exact: bool = False
    tf32: bool = False
    init_skip: list[str] = field(default_factory=list)
    init_rename: dict[str, Any] | None = None
    num_threads: Literal["auto"] | Count = "auto"
    optimized_metric: str = "val/loss"
    # Top-level keys of the user's own. They reach the run through interpolations only.
    user_keys: dict[str, Any] = field(default_factory=dict)
    # How each interpolated value was written, such as {"data.path": "${paths.data}/a.txt"}.
    interpolations: dict[str, Any] = field(default_factory=dict)
    # What each derived key said before: see request.py.
    asked: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def lr_factor(self) -> float:
        power = {"none": 0, "linear": 1, "sqrt": 0.5}[self.lr_scaling]
        return (self.trainer.batch_size / (self.lr_base_batch_size or 1)) ** power

    @property
    def threads(self) -> int | None:
        """For each rank; None leaves it to the machine."""
        return (1 if self.exact else None) if self.num_threads == "auto" else self.num_threads

    @property
    def loss_tolerance(self) -> float:
        """How far rounding may move a loss between layouts, as a share of it."""
        return (
            1e-5 if self.precision == "fp32" and not (self.tf32 and self.device != "cpu") else 5e-3
        )

    def nodes(self, group: str) -> dict[str, Node]:
        """The "optimizer" or "scheduler" of each phase, by name. Without phases, the name is ""."""
        main = getattr(self, group)
        own = {phase.name: getattr(phase, group) for phase in self.trainer.phases}
        return {n: o if "_target_" in o else main | o for n, o in own.items()} or {"": main}

    def plain(self) -> dict[str, Any]:
        """The values as YAML has them, with the user's keys at the top level."""
        values = dataclasses.asdict(self)
        del values["asked"]
        user_keys, interpolations = values.pop("user_keys"), values.pop("interpolations")
        others = values["logger"].pop("others")
        values["logger"] = others if "_target_" in others else values["logger"] | others
        return values | user_keys | ({"interpolations": interpolations} if interpolations else {})

    def stored(self) -> dict[str, Any]:
        """The values that may be written to a file, sent to a logger or printed."""
        return masked(self.plain())


BUILT_IN = tuple(field.name for field in dataclasses.fields(Config) if field.name != "asked")


def load_config(values: dict[str, Any]) -> Config:
    """Plain values as a `Config`, or an error that names the first mistake."""
    known = {key: value for key, value in values.items() if key in BUILT_IN}
    user_keys = {key: value for key, value in values.items() if key not in BUILT_IN}
    known["logger"] = _with_other_keys_apart(parse(known.get("logger", {}), dict, "logger"))
    config: Config = parse(known | {"user_keys": user_keys}, Config, "")
    if config.exact and config.trainer.compile:
        raise UserError(
            "exact=true cannot hold with trainer.compile, whose kernels depend on the shapes that "
            "a rank has seen. Set trainer.compile=false."
        )
    if config.lr_scaling != "none" and config.lr_base_batch_size is None:
        raise UserError(
            f"lr_scaling={config.lr_scaling} needs lr_base_batch_size, "
            "the global batch that optimizer.lr was tuned for."
        )
    if (config.init_skip or config.init_rename) and not config.init_from:
        raise UserError("init_skip and init_rename apply to init_from, which is not set.")
    for old, new in (config.init_rename or {}).items():
        parse(new, str | list[str], f"init_rename.{parse(old, str, 'init_rename')}")
    if len(config.nodes("optimizer")) < len(config.trainer.phases):
        raise UserError("Two of trainer.phases have the same name.")
    for scheduler in config.nodes("scheduler").values():
        parse(scheduler.get("warmup_steps"), Natural | None, "scheduler.warmup_steps")
        for key in ("warmup_ratio", "min_lr_ratio"):
            parse(scheduler.get(key, 0), Share, f"scheduler.{key}")
    if config.trainer.epochs and config.trainer.max_tokens:
        raise UserError("trainer.epochs and trainer.max_tokens both set the length. Make one null.")
    if not (config.trainer.epochs or config.trainer.max_tokens):
        check_warmup(config)
    return config


def _with_other_keys_apart(node: Node) -> Node:
    """The logger's keys, with those that have no field under `others`."""
    if "_target_" not in node:
        own = {known.name for known in dataclasses.fields(LoggerConfig)} - {"others"}
        others = {key: value for key, value in node.items() if key not in own}
        return {key: node[key] for key in node.keys() & own} | {"others": others}
    if node.get("backend") == "wandb":
        raise UserError(
            f"To run {node['_target_']} beside wandb, put its keys under a name of their own, "
            "as conf/logger/tensorboard.yaml does."
        )
    return {"others": {key: value for key, value in node.items() if key != "backend"}}


def check_warmup(config: Config) -> None:
    warmup = max(node.get("warmup_steps") or 0 for node in config.nodes("scheduler").values())
    length = config.trainer.max_steps
    if warmup > length and not config.trainer.smoke_test:
        raise UserError(
            f"scheduler.warmup_steps={warmup} is longer than the run ({length} updates). "
            "Shorten the warm-up, or raise trainer.max_steps."
        )


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values under dotted keys, as overrides write them."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, dict) and value
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat
