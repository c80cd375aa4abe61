"""Build objects from the config. Everything that this calls takes ordinary arguments."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import Subset

from isotrain.config import Config, secrets, targets
from isotrain.config.schema import LENGTHS
from isotrain.data import Data
from isotrain.data.base import map_sets, named_sets
from isotrain.data.node import check_node, from_node
from isotrain.data.stream import HEAD, Stream, StreamBatches
from isotrain.data.weights import weighted
from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from isotrain.optim import param_groups, prepare_schedule
from isotrain.optim.checks import check_optimizer, splitting_refusal
from isotrain.optim.groups import scale_rates
from isotrain.optim.phased import PhasedScheduler, phased
from isotrain.sharding import Sharding, strategy
from isotrain.sharding.base import Needs
from isotrain.training import blocks
from isotrain.training.batches import Batches, MicroBatch
from isotrain.training.contract import check_takes_phase
from isotrain.training.exact import one_thread
from isotrain.training.initialise import (
    CannotStartEmpty,
    empty_parameters,
    faithfully_empty,
    has_init_weights,
    initialiser,
    whole,
)
from isotrain.training.norms import unsync_batch_norms, uses_batch_statistics
from isotrain.training.order import Mixture, length_finder
from isotrain.training.passes import mode_setter
from isotrain.training.precision import check_precision
from isotrain.training.seeds import reseed
from isotrain.training.state import TrainState

log = logging.getLogger(__name__)


def check_spelling(config: Config) -> None:
    """The checks that need no data, so that a misspelling does not wait for a tokeniser."""
    check_node(config.data)
    targets.check(config.model, "model")
    for phase, node in config.nodes("scheduler").items():
        key = _key(phase, "scheduler")
        targets.check(_scheduler_node(node), key, injected=("optimizer", *LENGTHS))
    if "candidates" not in config.optimizer:  # `auto` checks each as it comes to it
        for phase, node in config.nodes("optimizer").items():
            targets.check(node, _key(phase, "optimizer"), injected=(), positional=1)
            check_optimizer(_factory(node), bool(phase), has_own_loop(config))
    if has_own_loop(config):
        loop(config)
    if config.sharding.strategy != "auto":
        chosen = strategy(config.sharding.strategy)
        chosen.arguments(config)
        chosen.check(needs(config, config.device))


def _key(phase: str, group: str) -> str:
    return f"trainer.phases[{phase}].{group}" if phase else group


def data(config: Config) -> Data:
    model_config, trainer = secrets.revealed(config.model, "model"), config.trainer
    built = from_node(config.data, config.seed, model_config=model_config)
    if isinstance(built.train, Stream):
        built.train.read_head(max(HEAD, trainer.batch_size))
    elif isinstance(built.train, Mixture):
        built.train.ahead = trainer.skip_samples

    def held(part: Any) -> Any:
        return part.held(trainer.eval_samples, "validation") if isinstance(part, Stream) else part

    return weighted(dataclasses.replace(built, val=map_sets(held, built.val)), trainer.sampling)


def batches(
    config: Config, data: Data, ranks: Ranks, updates: range, bookmark: Any = None
) -> Iterator[list[MicroBatch]]:
    """A stream, which goes on from its `bookmark`, may end before `updates` do, or after."""
    trainer, place = config.trainer, (ranks.rank, ranks.size)
    skip = trainer.skip_batches
    first = max(skip, 0) if trainer.overfit else updates.start + skip
    if isinstance(data.train, Stream):
        stream = StreamBatches(data.train, data.collate, config, place, first, bookmark)
        return itertools.repeat(next(stream, [])) if trainer.overfit else stream
    sizes = trainer.batch_size, trainer.micro_batch_size
    options: Any = trainer.drop_last, trainer.sort_by_length, data.transform_batch
    dealt = Batches(data.train, data.collate, *sizes, config.seed, *place, *options)
    numbers = [first] * len(updates) if trainer.overfit else range(first, updates.stop + skip)
    return _loaded(dealt, numbers, config, ranks)


def validation_sets(
    config: Config, data: Data, ranks: Ranks, most: int | None = None, in_process: bool = False
) -> dict[str, Iterator[list[MicroBatch]]]:
    """By name, each cut down to an even spread of `most` samples, or of trainer.eval_samples."""
    if in_process:
        trainer = dataclasses.replace(config.trainer, loader_workers=0)
        config = dataclasses.replace(config, trainer=trainer)
    most, sets = most or config.trainer.eval_samples, {}
    for name, samples in named_sets(data.val).items():
        if most and len(samples) > most:
            samples = Subset(samples, [place * len(samples) // most for place in range(most)])
        sets[name] = validation_batches(config, dataclasses.replace(data, val=samples), ranks)
    return sets


def validation_batches(config: Config, data: Data, ranks: Ranks) -> Iterator[list[MicroBatch]]:
    """One micro-batch for each rank at a time."""
    micro = min(config.trainer.micro_batch_size, config.trainer.batch_size)
    dealt = Batches(data.val, data.collate, micro * ranks.size, micro, None, ranks.rank, ranks.size)
    return _loaded(dealt, range(dealt.per_epoch), config, ranks)


def _loaded(
    dealt: Batches, updates: Sequence[int], config: Config, ranks: Ranks
) -> Iterator[list[MicroBatch]]:
    loader = dealt.load(updates, config.trainer.loader_workers, ranks.device)
    for _ in updates:
        with one_thread(config):  # as in a loader worker
            micro_batches = next(loader)
        yield micro_batches


def injected_kwargs(info: dict[str, Any], tokenizer: Any, val_data: Any) -> dict[str, Any]:
    """What the model's constructors receive if they name it."""
    extras = {"tokenizer": tokenizer, "val_data": val_data}
    return {name: value for name, value in extras.items() if value is not None} | info


def model(config: Config, info: dict[str, Any], empty: bool = False) -> nn.Module:
    """The plain model: with its first weights, or `empty`, with parameters on the meta device."""
    construct = functools.partial(targets.instantiate, config.model, "model", **info)
    if empty:
        reseed("model", config.seed)
        with empty_parameters():
            return construct()
    built = whole(construct, config.seed)
    if not isinstance(built, nn.Module):
        name = config.model["_target_"]
        raise UserError(f"model._target_={name} gave a {type(built).__name__}, not an nn.Module.")
    if lazy := [name for name, p in built.named_parameters() if nn.parameter.is_lazy(p)]:
        raise UserError(f"{lazy[0]} is lazy and has no shape yet. Give that layer its input size.")
    return built


@contextlib.contextmanager
def _on_meta_device() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about weights loaded into meta tensors
            yield
    except CannotStartEmpty:
        raise
    except Exception as error:  # a real fault shows again when the model is built whole
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.120}"
        raise CannotStartEmpty(f"its constructor fails on the meta device ({reason})") from None


def settle_micro_batches(config: Config, data: Data, info: dict[str, Any]) -> None:
    """Fill in trainer.micro_batch_size=auto, and sort by length only where the model allows it."""
    trainer = config.trainer
    sorts = trainer.sort_by_length and length_finder(data.train) is not None
    is_auto = str(trainer.micro_batch_size) == "auto"
    outline = _training_outline(config, info) if sorts or is_auto else None
    has_statistics = outline is not None and uses_batch_statistics(outline)
    if is_auto:
        trainer.micro_batch_size = trainer.batch_size if has_statistics else 8
    if sorts and (has_statistics or getattr(outline, "couples_samples", False)):
        trainer.sort_by_length = False


def _training_outline(config: Config, info: dict[str, Any]) -> nn.Module | None:
    """The model in the modes that it trains in, if possible without weights."""
    try:
        with _on_meta_device():
            outline = model(config, info, empty=True)
    except CannotStartEmpty:
        outline = model(config, info)
    if not isinstance(outline, nn.Module):
        return None  # `model` refuses it
    if config.param_groups and not all(module.training for module in outline.modules()):
        groups(config, outline)  # what a rule freezes stays in eval mode too
    mode_setter(outline)()
    return outline


def optimizer_factory(config: Config) -> functools.partial:
    """Call it with parameter groups."""
    factories = {phase: _factory(node) for phase, node in config.nodes("optimizer").items()}
    return phased(factories, config.lr_factor) if config.trainer.phases else factories[""]


def _factory(node: dict[str, Any]) -> functools.partial:
    return targets.instantiate({**node, "_partial_": True}, "optimizer")


def groups(config: Config, model: nn.Module) -> list[dict[str, Any]]:
    """The optimizer's groups, at the scaled rates. Freezes what the rules freeze."""
    factory = _factory(config.optimizer)
    phases = {phase.name: phase.patterns for phase in config.trainer.phases}
    if phases:
        check_takes_phase(model)
    made = param_groups(
        model, config.param_groups, factory.func, phases, config.trainer.kinds_by_shape
    )
    return made if phases else scale_rates(made, factory, config.lr_factor)  # each scales its own


def sharded(config: Config, info: dict[str, Any], ranks: Ranks) -> Sharding:
    """The model and its optimizer, laid out over the ranks."""
    layout, trainer = config.sharding, config.trainer
    chosen = strategy(layout.strategy)

    def shard(built: nn.Module, **more: Any) -> Sharding:
        check_precision(config.precision, ranks.device, built)
        unsync_batch_norms(built)
        blocks.transform(built, layout.blocks, trainer.activation_checkpointing, trainer.compile)
        optimizer = optimizer_factory(config), groups(config, built)
        chosen.check(needs(config, ranks.device.type, built))
        return chosen(built, *optimizer, ranks, **chosen.arguments(config), **more)

    obstacle = None
    if chosen.shards_weights(config):
        try:
            empty = _empty_model(config, info)
            return shard(empty, init=initialiser(empty, config.seed))
        except CannotStartEmpty as reason:
            obstacle = str(reason)
    built = model(config, info)
    if obstacle and has_init_weights(built):
        log.warning(f"Each rank builds the whole model before sharding it: {obstacle}.")
    return shard(built)


def _empty_model(config: Config, info: dict[str, Any]) -> nn.Module:
    reseed("model", config.seed)
    with _on_meta_device():
        empty = faithfully_empty(lambda: targets.instantiate(config.model, "model", **info))
    if not any(parameter.is_meta for parameter in empty.parameters()):
        raise CannotStartEmpty("its constructor makes its parameters real")
    return empty


def scheduler(config: Config, optimizer: Any) -> Any:
    nodes, length = config.nodes("scheduler"), config.trainer.max_steps
    if not config.trainer.phases:
        return _scheduler(nodes[""], optimizer, length)
    optimizers = getattr(optimizer, "inner", optimizer).optimizers
    return PhasedScheduler([_scheduler(nodes[name], optimizers[name], length) for name in nodes])


def _scheduler(node: dict[str, Any], optimizer: torch.optim.Optimizer, length: int) -> Any:
    injected = {"optimizer": optimizer, **dict.fromkeys(LENGTHS, length)}
    try:
        built = targets.instantiate(_scheduler_node(node), "scheduler", **injected)
        if node.get("_partial_"):  # a partial waits for its optimizer
            return built() if "optimizer" in built.keywords else built(optimizer)
        return built
    except ValueError as error:
        raise UserError(f"{node['_target_']}: {error}") from None


def _scheduler_node(node: dict[str, Any]) -> dict[str, Any]:
    """warmup_ratio was already turned into warmup_steps, so the scheduler must not get it."""
    if "warmup_steps" not in node:
        return node
    return {key: value for key, value in node.items() if key != "warmup_ratio"}


def train_state(config: Config, info: dict[str, Any], ranks: Ranks) -> TrainState:
    laid_out = sharded(config, info, ranks)
    if ranks.size > 1 and any(ranks.gather(not all(s.replicated for s in laid_out.shards))):
        factory, groups = optimizer_factory(config), laid_out.inner.param_groups
        if reason := splitting_refusal(factory, groups, ranks.device):
            raise UserError(f"sharding={config.sharding.strategy} {reason}.")
    schedule = prepare_schedule(ranks.accelerator, scheduler(config, laid_out.optimizer))
    return TrainState(config, ranks, laid_out, schedule)


def has_own_loop(config: Config) -> bool:
    return config.loop != Config.loop


def loop(config: Config) -> Callable[[Any], object]:
    function = targets.locate({"_target_": config.loop}, "loop")
    try:
        inspect.signature(function).bind("trainer")
    except (TypeError, ValueError):
        raise UserError(f"loop={config.loop} must be a function of the trainer alone.") from None
    return function


def needs(config: Config, device: str, model: nn.Module | None = None) -> Needs:
    """What this config asks of a strategy."""
    optimizer = None if "candidates" in config.optimizer else optimizer_factory(config).func
    offload = bool(config.sharding.offload)
    return Needs(config.precision, device, optimizer, model, config.exact, offload)
