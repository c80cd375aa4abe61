"""A loop written for Accelerate gives plain PyTorch's weights when its optimizer is wrapped."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from safetensors.torch import load_file
from torch import nn

from tests.cases import FOLDER, cases_on_ranks
from tests.harness import needs_package, on_ranks
from tests.zero.awkward import MODELS, Plain
from tests.zero.pair import STAGES, Side, close, on_model, same_as_plain, sgd


def adam(params):
    return torch.optim.AdamW(params, lr=1e-2, eps=1e-3)


def accumulating_and_clipping(side, folder):
    optimizer, model, norms = side.wrap(sgd), side.model, []
    if not side.sharded:
        for seed in range(0, 6, 2):
            ((model(side.batch(seed)) + model(side.batch(seed + 1))) / 2).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
            optimizer.step()
            optimizer.zero_grad()
        return norms
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, optimizer)
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    for seed in range(6):
        with accelerator.accumulate(model):
            accelerator.backward(model(side.batch(seed)))
            if accelerator.sync_gradients:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.05))
            optimizer.step()
            optimizer.zero_grad()
    return norms


def ddp_averages_what_another_optimizer_steps(side, folder):
    model, params = side.model, list(side.model.parameters())
    optimizers = [side.wrap(sgd(params[2:])), sgd(params[:2])]
    if side.sharded:
        model, *optimizers = Accelerator(cpu=True).prepare(model, *optimizers)
    for seed in range(3):
        model(side.batch(seed)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def resuming_from_save_state(side, folder):
    optimizer = side.wrap(adam)
    if not side.sharded:
        return side.train(optimizer, range(4))
    for resumed in (False, True):
        accelerator = Accelerator(cpu=True)
        if resumed:
            side.model = Plain()
            optimizer = side.wrap(adam)
        side.model, optimizer = accelerator.prepare(side.model, optimizer)
        if resumed:
            accelerator.load_state(folder)
        side.train(optimizer, (2, 3) if resumed else (0, 1))
        if not resumed:
            accelerator.save_state(folder)
            dist.barrier()
    side.model = side.model.module


def saving_the_model(side, folder):
    side.train(side.wrap(adam), range(2))
    if not side.sharded:
        return side.model.state_dict()
    Accelerator(cpu=True).save_model(side.model, folder)
    dist.barrier()
    return load_file(f"{folder}/model.safetensors")


@on_model(MODELS["Tied"])
def tied_weights_are_saved_once(side, folder):
    side.train(side.wrap(adam), range(2))
    Accelerator(cpu=True).save_model(side.model, f"{folder}/{side.sharded}")
    dist.barrier()
    return load_file(f"{folder}/{side.sharded}/model.safetensors")


def in_a_folder(loop, stage, root):
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    same_as_plain(loop, stage, f"{root}/{loop.__name__}{stage}")


LOOPS = [
    accumulating_and_clipping,
    ddp_averages_what_another_optimizer_steps,
    resuming_from_save_state,
    saving_the_model,
    tied_weights_are_saved_once,
]
CASES = list(itertools.product(LOOPS, STAGES, [FOLDER]))
test_loops_under_accelerate = cases_on_ranks(2, in_a_folder, CASES)


def wrapped_too_late():
    side = Side(2, Plain)
    model = nn.parallel.DistributedDataParallel(side.model)
    side.wrap(sgd)
    with side.refused("built before the ZeroOptimizer"):
        model(side.batch(0))


def test_a_ddp_that_came_first_is_refused():
    on_ranks(wrapped_too_late, 2)


def save_pretrained(stage, folder):
    import transformers

    def build():
        sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 8}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, **sizes))

    side, tokens = Side(stage, build), torch.arange(8)[None]
    optimizer = side.wrap(adam)
    side.model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    state = side.model.state_dict()
    side.model.save_pretrained(f"{folder}/{stage}", is_main_process=side.rank == 0)
    dist.barrier()
    close(transformers.GPT2LMHeadModel.from_pretrained(f"{folder}/{stage}").state_dict(), state)


test_save_pretrained = pytest.mark.slow(
    needs_package("transformers")(
        cases_on_ranks(2, save_pretrained, itertools.product(STAGES, [FOLDER]))
    )
)
