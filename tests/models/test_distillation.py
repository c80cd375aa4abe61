import copy

import pytest
import torch
from safetensors.torch import load_file

from tests.harness import ROOT, curve, isotrain
from tests.models.distillation import Distillation, points

STEPS, DECAY = 6, 0.7


def losses(model, dataset):
    outputs = model(dataset.tensors)
    labels = outputs["loss_labels"] / (dataset.tensors[1] != -100).sum()
    teacher = outputs["loss_teacher"] / len(dataset)
    return {"loss": labels + teacher, "loss_labels": labels, "loss_teacher": teacher}, outputs


def plain_pytorch():
    """Every update sees the whole training set, so the sample order plays no part."""
    model, (train, val), curves = Distillation(), points(), {}
    average = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.student.parameters(), 0.05, (0.9, 0.95), weight_decay=0)
    for step in range(1, STEPS + 1):
        model.on_update(step)
        average.on_update(step)
        trained, _ = losses(model, train)
        trained["loss"].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast, 1 - DECAY)
            evaluated, outputs = losses(average, val)
        for kind, row in {"train": trained, "val": evaluated | model.metrics(outputs)}.items():
            for name, value in row.items():
                curves.setdefault(f"{kind}/{name}", {})[step] = value.item()
    return curves, average.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "then"),
    [
        (["num_processes=2"], ["sharding=zero", "sharding.stage=3", "num_processes=3"]),
        (["sharding=fsdp", "num_processes=3"], ["sharding=zero", "num_processes=2"]),
    ],
)
def test_losses_teacher_annealing_metrics_and_average_equal_plain_pytorch(tmp_path, first, then):
    for group, target in {"model": "Distillation", "data": "points"}.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "own.yaml").write_text(f"_target_: tests.models.distillation.{target}")
    run = tmp_path / "run"
    isotrain(
        *("train", "--config-dir", tmp_path, "model=own", "data=own", f"run_dir={run}", *first),
        *("optimizer.lr=0.05", "optimizer.weight_decay=0", f"trainer.ema_decay={DECAY}"),
        *("scheduler=constant", "scheduler.warmup_steps=0", "logger=none", "device=cpu"),
        *("trainer.batch_size=11", "trainer.micro_batch_size=3", "trainer.max_steps=3"),
        *("trainer.log_every=1", "trainer.eval_every=1", "trainer.ema_warmup=false"),
        cwd=ROOT,
    )
    isotrain("resume", run, f"trainer.max_steps={STEPS}", *then, cwd=ROOT)

    curves, weights = plain_pytorch()
    assert len(curves) == 8
    for name, expected in curves.items():
        assert curve(run, name) == pytest.approx(expected, rel=1e-5), name
    torch.testing.assert_close(load_file(run / "model.safetensors"), dict(weights))
