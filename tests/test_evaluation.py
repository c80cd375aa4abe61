"""Metric objects, lists and gradients in evaluation, beside one pass in plain PyTorch."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from isotrain import build
from isotrain.config.compose import compose
from isotrain.errors import UserError
from isotrain.training import trials
from isotrain.training.batches import Batches
from isotrain.training.update import update
from tests.cases import call, cases_on_ranks
from tests.checkpoint.lives import layout
from tests.harness import ROOT, curve, isotrain
from tests.test_ported import model, ranks, started
from tests.toys import Net

torchmetrics = pytest.importorskip("torchmetrics")


class Projected(torchmetrics.SumMetric):
    """It has weights of its own, as FID has."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1).requires_grad_(False)

    def update(self, x):
        super().update(self.layer(x))


class Scored(Net):
    def __init__(self):
        super().__init__()
        self.seen, self.projected = torchmetrics.CatMetric(), Projected()
        self.plain = {"count": torchmetrics.SumMetric()}
        self.scores = torchmetrics.MetricCollection(
            {"mse": torchmetrics.MeanSquaredError(), "pearson": torchmetrics.PearsonCorrCoef()}
        )

    def forward(self, batch):
        found = self.predict(batch["x"])
        self.seen.update(value=batch["y"])  # in training too
        if not self.training:
            self.scores(found, batch["y"])
            self.plain["count"].update(torch.ones_like(found))
            self.projected.update(batch["x"])
        return {"loss": (found - batch["y"]).square().sum()}

    def metrics(self, outputs):
        seen = self.seen.compute()
        found = {"seen": seen, "count": self.plain["count"].compute()}
        return found | {"projected": self.projected.compute(), **self.scores.compute()}


class Listed(Net):
    extra = 0

    def forward(self, batch):
        found = self.predict(batch["x"])
        items = [
            {"large": x[x > 0], "name": f"{y:.3f}"}
            for x, y in zip(batch["x"], batch["y"], strict=True)
        ]
        return {"error": found - batch["y"], "items": items + [None] * self.extra}

    def batch_loss(self, outputs):
        assert len(outputs["items"]) == len(outputs["error"])
        return {"loss": outputs["error"].square().mean()}

    def after_update(self, step, outputs):
        assert len(outputs["items"]) == 11

    def metrics(self, outputs):
        items = outputs["items"]
        sizes = torch.tensor([len(item["large"]) for item in items])
        return {"sizes": sizes, "names": torch.tensor([float(item["name"]) for item in items])}


class Physical(Net):
    """Its loss holds a derivative by its input."""

    def forward(self, batch):
        x = batch["x"].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.predict(x).sum(), x, create_graph=True)
        return {"loss": (slope.sum(1) - batch["y"]).square().sum()}


class PhysicalByItself(Physical):
    forward = torch.enable_grad()(Physical.forward)


def evaluates_as_one_plain_pass(name, strategy, world_size):
    """23 samples in micro-batches of 3: the last is short, and one of three ranks idles."""
    overrides = model(f"test_evaluation.{name}", *layout(strategy, world_size), "optimizer.lr=0")
    config, data, state = started(
        [*overrides, "+data.val_fraction=0.46", "+data.split_method=shuffled"]
    )
    plain, batch = build.model(config, {}).eval(), data.collate(list(data.val))
    for part in (*plain.modules(), *getattr(plain, "plain", {}).values()):
        part.distributed_available_fn = bool
    outputs = plain(batch)
    expected = plain.metrics(outputs) if hasattr(plain, "metrics") else {}
    expected["loss"] = (
        outputs["error"].square().mean() if "error" in outputs else outputs["loss"] / 23
    )

    trials.try_validation(
        state.passes, config, lambda n: build.validation_sets(config, data, ranks(), n)
    )
    for step, micro_batches in enumerate(build.batches(config, data, ranks(), range(2)), 1):
        update(state, step, micro_batches)
        found = state.evaluate(step, build.validation_sets(config, data, ranks())).metrics
        for key, value in expected.items():
            numbers = [x for n, x in found.items() if n.split("/")[1] == key]
            assert numbers == pytest.approx(value.flatten().tolist(), rel=1e-4), key


def a_list_of_another_length_is_refused():
    config, data, state = started(model("test_evaluation.Listed"))
    state.passes.model.extra = 1
    with pytest.raises(UserError, match="'items' is a list of 4 for 3 samples"):
        state.evaluate(0, build.validation_sets(config, data, ranks()))


class TrainedOnly(Net):
    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()

    def forward(self, batch):
        if self.training:
            self.mean.update(batch["y"])
        return super().forward(batch)

    def metrics(self, outputs):
        return {"mean": self.mean.compute()}


def a_metric_that_validation_never_updated_is_refused():
    config, data, state = started(model("test_evaluation.TrainedOnly"))
    with pytest.raises(UserError, match="a MeanMetric that validation never updated"):
        state.evaluate(0, build.validation_sets(config, data, ranks()))


def test_torch_defaults_takes_another_scheduler():
    assert compose(["experiment=torch_defaults"]).scheduler["warmup_steps"] == 0
    replaced = compose(["experiment=torch_defaults", "scheduler=cosine"]).scheduler
    assert replaced == compose(["scheduler=cosine"]).scheduler


MODELS = ["Scored", "Listed", "Physical", "PhysicalByItself"]
test_on_three_ranks = cases_on_ranks(
    3,
    evaluates_as_one_plain_pass,
    [
        (name, strategy, 3)
        for name in MODELS
        for strategy in ("ddp", "zero2", "zero3", "fsdp")
        if strategy != "fsdp" or "Physical" not in name  # it has no second derivatives
    ],
)
test_on_three_ranks = pytest.mark.slow(test_on_three_ranks)
test_on_one_rank = cases_on_ranks(
    1,
    call,
    [
        *((evaluates_as_one_plain_pass, name, "ddp", 1) for name in MODELS),
        (a_list_of_another_length_is_refused,),
        (a_metric_that_validation_never_updated_is_refused,),
    ],
)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Listed", "Physical"])
def test_it_passes_verify(name, tmp_path):
    overrides = model(f"test_evaluation.{name}")
    assert "does not change" in isotrain(
        "verify", *overrides, "--updates=1", cwd=tmp_path, timeout=400
    )


@pytest.mark.slow
def test_with_torch_defaults_a_ported_module_has_the_weights_of_its_plain_loop(
    tmp_path, monkeypatch
):
    folder = ROOT / "examples/lightning"
    monkeypatch.syspath_prepend(folder)
    import classifier

    shared = ["experiment=torch_defaults", "trainer.max_steps=40", "logger=none", "device=cpu"]
    own = ["--config-dir=conf", "model=classifier", "data=classifier", f"run_dir={tmp_path}/run"]
    isotrain("train", *shared, *own, cwd=folder)

    config = compose([*shared, "~model", "+model={_target_:classifier.Classifier,width:32}"])
    net, (train, val) = build.model(config, {}).net, classifier.splits()  # the same first weights
    order = Batches(train, torch.utils.data.default_collate, 32, 32, config.seed)
    optimizer = torch.optim.AdamW(net.parameters())
    for step in range(40):
        x, y = order[step][0].batch
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = {f"net.{name}": tensor for name, tensor in net.state_dict().items()}
    torch.testing.assert_close(load_file(tmp_path / "run/model.safetensors"), weights)
    f1 = torchmetrics.functional.f1_score(
        net(val.tensors[0]), val.tensors[1], "multiclass", num_classes=3, average="macro"
    )
    assert curve(tmp_path / "run", "val/f1")[40] == pytest.approx(f1.item())


def test_the_detection_example_counts_a_box_once(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "examples/detection")
    from detection import average_precision

    left, right, far = ([x, 0.5, 0.2, 0.2] for x in (0.2, 0.5, 0.8))
    truth = {"boxes": torch.tensor([left, right, far]), "class_labels": torch.tensor([0, 0, 0])}
    found = truth | {"boxes": torch.tensor([left, left, right]), "scores": torch.tensor([3, 2, 1])}
    assert average_precision([found], [truth], 0) == pytest.approx((1 + 2 / 3) / 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["segmentation", "detection"])
def test_an_example_passes_verify(name):
    pytest.importorskip("transformers")
    overrides = ["--config-dir=conf", f"experiment={name}", "logger=none", "device=cpu"]
    overrides += ["trainer.batch_size=8", "trainer.micro_batch_size=3", "trainer.eval_samples=8"]
    folder = ROOT / "examples" / name
    assert "does not change" in isotrain(
        "verify", *overrides, "--updates=1", cwd=folder, timeout=400
    )
