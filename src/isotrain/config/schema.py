"""The typed schema of conf/train.yaml and the checks across its keys. Imports no torch.

Defaults live in the YAML. Give a new field a default here too, so that older runs still open.
"""

import dataclasses
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from isotrain.config.parsing import Rule, parse
from isotrain.errors import UserError

Node = dict[str, Any]  # a `_target_` and its arguments, checked against its signature

Count = Annotated[int, Rule("a whole number, 1 or more", lambda n: n >= 1)]
Natural = Annotated[int, Rule("a whole number, 0 or more", lambda n: n >= 0)]
Positive = Annotated[float, Rule("a number above 0", lambda x: 0 < x < float("inf"))]
Share = Annotated[float, Rule("a number from 0 to 1", lambda x: 0 <= x <= 1)]
_SIZE = re.compile(r"(?=[\d.]*[1-9])\d+(\.\d+)? ?([KMGT]i?)?B", re.IGNORECASE)
Size = Annotated[str, Rule("a size such as 16MiB", _SIZE.fullmatch)] | Count

GROUPS = ("model", "data", "optimizer", "scheduler", "sharding", "logger", "cluster", "experiment")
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
    "trainer.eval_every",
    "trainer.profile",
    "optimized_metric",
    # Paths. The data's content is compared instead.
    "run_dir",
    "data.*path",
    # Other ways to write keys that are compared.
    "choices.*",
    "interpolations.*",
    "trainer.epochs",
    "trainer.batch_size_per_process",
)


@dataclass
class TrainerConfig:
    max_steps: Count
    epochs: Positive | None
    batch_size: Count
    batch_size_per_process: Count | None
    clip_grad_norm: Positive | None
    ema_decay: Share | None
    micro_batch_size: Count
    activation_checkpointing: bool
    compile: bool
    loader_workers: Natural
    log_every: Count
    eval_every: Count
    profile: bool


@dataclass
class CheckpointConfig:
    every: Count
    keep: Count
    grace_period: Positive


@dataclass
class ShardingConfig:
    strategy: Literal["ddp", "zero", "fsdp", "auto"]
    stage: Literal[1, 2, 3] | None
    chunk_size: Literal["auto"] | Size | None
    offload: bool | None
    blocks: list[str] | None


@dataclass
class LoggerConfig:
    backend: Literal["wandb", "none"]
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: list[str] = field(default_factory=list)


@dataclass
class ClusterConfig:
    executor: Literal["none", "slurm", "local"] = "none"
    nodes: Count = 1
    gpus_per_node: Natural = 0
    cpus_per_task: Count | None = None
    time: Annotated[int, Rule("whole minutes, 1 or more", lambda n: n >= 1)] = 60
    partition: str | None = None
    requeues: Natural = 5
    wait: bool = False
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class Config:
    seed: int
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
    exact: bool = False
    num_threads: Literal["auto"] | Count = "auto"
    optimized_metric: str = "val/loss"
    # Top-level keys of the user's own. They reach the run through interpolations only.
    user_keys: dict[str, Any] = field(default_factory=dict)
    # How each interpolated value was written, such as {"data.path": "${paths.data}/a.txt"}.
    interpolations: dict[str, Any] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A job that an earlier release queued lacks the newer fields.
        Config.__init__(self, **state)

    @property
    def lr_factor(self) -> float:
        power = {"none": 0, "linear": 1, "sqrt": 0.5}[self.lr_scaling]
        return (self.trainer.batch_size / (self.lr_base_batch_size or 1)) ** power

    @property
    def threads(self) -> int | None:
        """For each rank; None leaves it to the machine."""
        return (1 if self.exact else None) if self.num_threads == "auto" else self.num_threads

    def plain(self) -> dict[str, Any]:
        """The values as config.yaml holds them, with the user's keys at the top level."""
        values = dataclasses.asdict(self)
        user_keys, interpolations = values.pop("user_keys"), values.pop("interpolations")
        return values | user_keys | ({"interpolations": interpolations} if interpolations else {})


BUILT_IN = tuple(field.name for field in dataclasses.fields(Config))


def load_config(values: dict[str, Any]) -> Config:
    """Plain values as a `Config`, or an error that names the first mistake."""
    known = {key: value for key, value in values.items() if key in BUILT_IN}
    user_keys = {key: value for key, value in values.items() if key not in BUILT_IN}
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
    parse(config.scheduler.get("warmup_steps"), Natural | None, "scheduler.warmup_steps")
    for key in ("warmup_ratio", "min_lr_ratio"):
        parse(config.scheduler.get(key, 0), Share, f"scheduler.{key}")
    if config.trainer.epochs is None:
        check_warmup(config)
    return config


def check_warmup(config: Config) -> None:
    warmup, length = config.scheduler.get("warmup_steps") or 0, config.trainer.max_steps
    if warmup > length:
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
