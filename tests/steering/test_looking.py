import json
import math
import re
import shlex

import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import isotrain as package
from isotrain import build
from isotrain.config.compose import compose
from isotrain.errors import UserError
from isotrain.launch.ranks import Ranks
from isotrain.tracking.metrics import read_rows
from isotrain.tracking.plots import panels_of
from isotrain.training.reports import Table, to_loggable
from tests.checkpoint.lives import layout, stop_after, weights
from tests.harness import curve, isotrain, summary
from tests.steering.models import steered
from tests.toys import TINY

pytestmark = pytest.mark.slow

SLOW = pytest.mark.slow


def test_what_on_evaluation_returns_reaches_the_folder_and_each_logger(tmp_path):
    recorder = "+logger.mine={_target_:tests.steering.models.Recorder,name:mine}"
    shows = steered("Shows", "trainer.ema_decay=0.5", "logger=[none,tensorboard]", recorder)
    run = tmp_path / "run"
    output = stop_after(4, "train", *shows, *layout("zero3", 2), f"run_dir={run}")
    assert output.count("logger.mine failed in log, and the run goes on: lost") == 1
    isotrain("resume", run, *layout("fsdp", 2))
    isotrain("train", *steered("Shows", "trainer.ema_decay=0.5"), f"run_dir={tmp_path}/plain")
    assert curve(run, "val/first") == pytest.approx(curve(tmp_path / "plain", "val/first"))
    assert package.load(run).x.shape == (1, 4)

    assert (run / "media/story/step-00000003.txt").read_text() == "at 3 *not bold*"
    assert (run / "media/___table/step-00000006.csv").read_text() == "text,n\n'=1+1,6\na|b,2\n"
    pictures = [Image.open(file) for file in run.glob("media/noise/*")]
    assert pictures[0].size == (18, 8) and pictures[0].tobytes() == pictures[1].tobytes()

    calls = list(map(json.loads, (run / "mine.jsonl").read_text().splitlines()))
    run_id = summary(run)["id"]
    ends = [
        ["start", run_id, 0],
        ["finish", "interrupted"],
        ["start", run_id, 5],
        ["finish", "finished"],
    ]
    assert [call for call in calls if call[0] != "log"] == ends
    assert calls[-2][:2] == ["log", 6] and calls[-2][2]["val/first"] == summary(run)["val/first"]

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    scalars = {event.step: event.value for event in events.Scalars("train/loss")}
    assert scalars == pytest.approx(curve(run, "train/loss"))
    assert [event.step for event in events.Images("noise")] == [3, 6]
    assert len(events.Tensors("story/text_summary")) == 2


def test_a_logger_may_be_the_whole_node(tmp_path):
    (tmp_path / "logger").mkdir()
    (tmp_path / "logger/mine.yaml").write_text("_target_: tests.steering.models.Recorder\nname: a")
    mine = ["logger=mine", f"--config-dir={tmp_path}", "debug=smoke", f"run_dir={tmp_path}/run"]
    isotrain("train", *steered("Scripted"), *mine)
    assert (tmp_path / "run/a.jsonl").read_text().endswith('["finish", "finished"]\n')
    assert "is finished" in isotrain("resume", tmp_path / "run")
    with pytest.raises(UserError, match="under a name of their own"):
        compose(["logger=[wandb,mine]"], str(tmp_path))
    assert "Did you mean 'artifacts'" in isotrain("train", "+logger.artefacts=true", code=1)


def test_kinds_of_values():
    (figure := Figure(figsize=(1, 1), dpi=20)).subplots()
    values = {"figure": figure, "grey": -torch.ones(2, 5), "hwc": torch.zeros(5, 6, 3).numpy()}
    values |= {"columns": {"a": [1], "b": ["x"]}, "nested": {"a": True}, "texts": ["a", "b"]}
    found = to_loggable(values, "on_evaluation", matrices_are_images=True)
    assert [found.pop(name).size for name in ("figure", "grey", "hwc")] == [
        (20, 20),
        (5, 2),
        (6, 5),
    ]
    assert found == {"columns": Table(["a", "b"], [[1, "x"]]), "nested/a": 1, "texts": "a\n\nb"}
    for wrong in (None, torch.zeros(2, 5, 6, 7), {"a": [1], "b": [1, 2]}):
        with pytest.raises(UserError, match="'x' is no number, text, image or table"):
            to_loggable({"x": wrong}, "on_evaluation", matrices_are_images=True)


def test_padded_rows_vectors_zero_counts_and_extra_terms(tmp_path):
    ragged = steered("Ragged", "+data.val_fraction=0.4")
    output = isotrain("train", *ragged, *layout("zero2", 2), f"run_dir={tmp_path}")
    assert "is loss / samples + loss_aux / samples + loss_never / counts['loss_never']" in output
    facts = summary(tmp_path)
    assert (facts["val/right"], facts["val/pair/0"], facts["val/pair/1"]) == (1, 1, 2.5)
    assert facts["val/never"] is facts["train/never"] is facts["val/loss_never"] is None
    assert facts["val/loss"] == facts["val/loss_main"] + facts["val/loss_aux"]
    assert (tmp_path / "media/confusion/step-00000006.csv").read_text() == "0,1\n1.0,0.0\n0.0,1.0\n"
    panels = panels_of(read_rows(tmp_path / "metrics.jsonl"))
    assert panels["loss_aux"] == ["train/loss_aux", "val/loss_aux"] and len(panels["pair"]) == 2


@SLOW
@pytest.mark.parametrize("model", ["Shows", "Ragged"])
def test_verify_and_plan_take_them(model):
    watched = steered(model, "+data.val_fraction=0.4", "trainer.watch_every=1", "scheduler=plateau")
    assert "DIFFERS" not in isotrain("verify", *watched, "--fixed-micro-batch", timeout=240)
    assert "Memory per rank" in isotrain("plan", *watched)


def norms(run):
    rows = read_rows(run / "metrics.jsonl")
    return {(row["step"], k): v for row in rows for k, v in row.items() if "_norm/" in k}


WATCHED = ["train", *TINY, "trainer.watch_every=2", "trainer.log_every=5", "device=cpu"]
WATCHED += ["trainer.clip_grad_norm=0.1", "trainer.sample_tokens=5"]


@pytest.mark.parametrize(
    ("setting", "layouts"),
    [
        ("exact=true", [("zero3", 3)]),
        ("exact=false", [("zero1", 2), ("fsdp", 2)]),
        pytest.param("exact=true", [("ddp", 2), ("zero2", 2)], marks=SLOW),
        pytest.param("precision=fp16", [("ddp", 2), ("zero3", 2)], marks=SLOW),
    ],
)
def test_watched_norms_and_text_samples_are_equal_on_all_layouts(setting, layouts, tmp_path):
    isotrain(*WATCHED, setting, f"run_dir={tmp_path}/one")
    expected, final = norms(tmp_path / "one"), weights(tmp_path / "one")
    assert {step for step, _ in expected} == {2, 4, 6}
    for name, values in final.items():
        assert expected[6, f"weight_norm/{name}"] == pytest.approx(values.norm().item(), rel=1e-5)
    total = math.hypot(*(expected[6, f"grad_norm/{name}"] for name in final))
    assert total == pytest.approx(curve(tmp_path / "one", "grad_norm")[6], rel=1e-5) and total > 0.1
    tolerance = {"exact=true": 0, "exact=false": 1e-4, "precision=fp16": 1e-2}[setting]
    for name, processes in layouts:
        isotrain(*WATCHED, setting, *layout(name, processes), f"run_dir={tmp_path / name}")
        assert norms(tmp_path / name) == pytest.approx(expected, rel=tolerance, abs=0)
        texts = [tmp_path / run / "media/sample/step-00000006.txt" for run in ("one", name)]
        assert texts[0].read_bytes() == texts[1].read_bytes()


@pytest.mark.parametrize(
    ("fault", "overrides"),
    [
        ("forward", layout("zero3", 2)),
        ("backward", [*layout("ddp", 2), "trainer.activation_checkpointing=true"]),
        pytest.param("backward", layout("fsdp", 2), marks=SLOW),
        pytest.param("backward", [*layout("zero3", 3), "exact=true"], marks=SLOW),
        pytest.param("forward", [*layout("ddp", 1), "trainer.compile=true"], marks=SLOW),
    ],
)
def test_what_is_not_finite_is_traced_and_the_printed_branch_goes_on(fault, overrides, tmp_path):
    short = ["trainer.batch_size=6", "trainer.max_steps=4", "checkpoint.every=1"]
    config = compose(steered("Scripted", *short))
    guilty = list(build.batches(config, build.data(config), Ranks.alone(), range(3)))[2][1].indices
    diverges = steered("Diverges", f"+model.fault={fault}", f"+model.sample={guilty[1]}", *short)
    output = isotrain("train", *diverges, *overrides, f"run_dir={tmp_path}/a run", code=1)
    assert f"at update 3. It arose in the {fault} pass of blocks.1 (Spoils)" in output
    assert f"samples {', '.join(map(str, guilty))}." in output
    assert fault == "forward" or "from blocks.1.inner.bias back" in output
    isotrain(*shlex.split(re.search("isotrain (branch .*)", output)[1]), *layout("ddp", 1))
    assert list(curve(tmp_path / "a run-branch", "train/loss")) == [1, 2, 3, 4]


def test_the_presets(tmp_path):
    long = ["trainer.max_steps=1000", "scheduler.warmup_steps=700", "logger=wandb", "device=cpu"]
    isotrain("train", *TINY, *long, "debug=smoke", f"run_dir={tmp_path}/smoke")
    assert list(curve(tmp_path / "smoke", "val/loss")) == [1, 2] and weights(tmp_path / "smoke")
    assert "is finished" in isotrain(
        "train", *TINY, *long, "debug=smoke", f"run_dir={tmp_path}/smoke"
    )
    still = steered("Scripted", "optimizer.lr=0", "debug=overfit", "logger=wandb")
    isotrain("train", *still, f"run_dir={tmp_path}/overfit")
    assert len(set(curve(tmp_path / "overfit", "train/loss").values())) == 1
    diverges = steered("Diverges", "+model.fault=backward", "+model.sample=1", "logger=wandb")
    output = isotrain("train", *diverges, "debug=anomaly", f"run_dir={tmp_path}/anomaly", code=1)
    assert "returned nan values" in output and "(x.square() * (~hit)" in output
    assert not list(tmp_path.glob("*/wandb"))
