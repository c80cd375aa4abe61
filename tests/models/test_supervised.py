from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from isotrain.errors import UserError
from isotrain.models import Supervised
from tests.ported import rmse
from tests.research import sum_with_offset

generator = torch.Generator().manual_seed(0)
INPUTS = torch.randn(7, 5, generator=generator)
VALUES = torch.rand(7, 3, generator=generator)
LABELS = torch.tensor([0, 2, 2, 1, 0, 0, 1])
MASKED = torch.tensor([-100, -100, 2, 1, -100, 0, 1])  # the first micro-batch has no target
WEIGHTS = torch.tensor([0.2, 1.0, 5.0])
CE = F.cross_entropy


def over_micro_batches(model, inputs, targets):
    """What the loop makes of uneven micro-batches: the sums over their counts."""
    sums, counts, rows = {}, {}, {}
    for batch in zip(inputs.split([2, 1, 4]), targets.split([2, 1, 4]), strict=True):
        for name, value in model(batch).items():
            if value.ndim:
                rows.setdefault(name, []).append(value)
                continue
            sums[name] = sums.get(name, 0) + value
            counts[name] = counts.get(name, 0) + model.counts(batch).get(name, len(batch[0]))
    joined = {name: torch.cat(parts) for name, parts in rows.items()}
    whole = model.batch_loss(joined) if hasattr(model, "batch_loss") else {}
    return {name: sums[name] / counts[name] for name in sums} | whole


@pytest.mark.parametrize(
    ("loss", "targets", "expected"),
    [
        (nn.MSELoss(), VALUES, F.mse_loss),
        (nn.MSELoss(reduction="sum"), VALUES, F.mse_loss),
        (nn.MSELoss(reduction="none"), VALUES.double(), F.mse_loss),
        (F.l1_loss, VALUES, F.l1_loss),
        (nn.KLDivLoss(reduction="batchmean"), VALUES, partial(F.kl_div, reduction="batchmean")),
        (nn.BCEWithLogitsLoss(WEIGHTS), VALUES, nn.BCEWithLogitsLoss(WEIGHTS)),
        (nn.MultiMarginLoss(), LABELS, F.multi_margin_loss),
        (nn.CrossEntropyLoss(), MASKED, CE),
        (
            nn.CrossEntropyLoss(ignore_index=0, reduction="none"),
            LABELS,
            partial(CE, ignore_index=0),
        ),
        (nn.CrossEntropyLoss(WEIGHTS), VALUES, partial(CE, weight=WEIGHTS)),
        (nn.NLLLoss(WEIGHTS, reduction="sum"), MASKED, partial(F.nll_loss, weight=WEIGHTS)),
        (
            partial(CE, weight=WEIGHTS, label_smoothing=0.1),
            MASKED,
            partial(CE, weight=WEIGHTS, label_smoothing=0.1),
        ),
        (lambda x, y: (x - y).square().mean(), VALUES, F.mse_loss),
        (lambda x, y: (x - y).square(), VALUES, F.mse_loss),
        (lambda x, y: (x - y).square().sum(), VALUES, lambda x, y: 3 * F.mse_loss(x, y)),
        (rmse, VALUES, rmse),
    ],
)
def test_micro_batches_add_up_to_the_loss_of_the_whole_batch(loss, targets, expected):
    network = nn.Linear(5, 3)
    ours = over_micro_batches(Supervised(network, loss), INPUTS, targets)["loss"]
    theirs = expected(network(INPUTS), targets.float() if targets.ndim > 1 else targets)
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(value, network.weight) for value in (ours, theirs)]
    torch.testing.assert_close(*gradients)


def test_class_weights_as_a_list_and_accuracy_over_the_positions_that_count():
    network, inputs = nn.Conv1d(1, 3, 1), INPUTS[:, None]
    targets = torch.stack([MASKED.roll(shift) for shift in range(5)], dim=1)
    model = Supervised(network, nn.CrossEntropyLoss(), class_weights=WEIGHTS.tolist())
    result, logits = over_micro_batches(model, inputs, targets), network(inputs)
    torch.testing.assert_close(result["loss"], CE(logits, targets, WEIGHTS))
    correct = (logits.argmax(1) == targets)[targets != -100]
    torch.testing.assert_close(result["accuracy"], correct.float().mean())


def test_only_classifiers_report_accuracy():
    network, flags = nn.Linear(5, 3), (VALUES > 0.5).float()
    outputs = network(INPUTS)
    for loss, targets, correct in [
        (nn.BCEWithLogitsLoss(), flags, (outputs > 0) == flags),
        (nn.MultiMarginLoss(), LABELS, outputs.argmax(1) == LABELS),
    ]:
        result = over_micro_batches(Supervised(network, loss), INPUTS, targets)
        torch.testing.assert_close(result["accuracy"], correct.float().mean())
    assert list(Supervised(network, nn.MSELoss())((INPUTS, VALUES))) == ["loss"]


def test_several_inputs_in_a_tuple_or_a_dict():
    network = nn.Bilinear(5, 3, 3)
    model = Supervised(network, nn.CrossEntropyLoss(), inputs=["x", "z"], targets="y")
    expected = CE(network(INPUTS, VALUES), LABELS, reduction="sum")
    for batch in ([INPUTS, VALUES, LABELS], {"y": LABELS, "z": VALUES, "x": INPUTS, "id": "a"}):
        torch.testing.assert_close(model(batch)["loss"], expected)


def test_metrics_see_outputs_and_targets_in_evaluation_only():
    network = nn.Linear(5, 3)
    model = Supervised(network, nn.MSELoss(), metrics={"worst": lambda x, y: (x - y).abs().max()})
    assert list(model((INPUTS, VALUES))) == ["loss"]
    with torch.no_grad():
        worst = (network(INPUTS) - VALUES).abs().max().item()
        assert model.metrics(model.eval()((INPUTS, VALUES))) == {"worst": worst}


def test_the_loss_is_fp32_with_bf16_parameters_and_under_autocast():
    model = Supervised(nn.Linear(5, 3), lambda x, y: (x - y) @ torch.ones(3), reduction="sum")
    with torch.autocast("cpu", torch.bfloat16):
        assert model((INPUTS, VALUES))["loss"].dtype == torch.float32
    outputs = model.bfloat16().network(INPUTS.bfloat16()).float()
    torch.testing.assert_close(model((INPUTS, VALUES))["loss"], (outputs - VALUES).sum())


@pytest.mark.parametrize(
    ("network", "loss", "batch", "message"),
    [
        (nn.Linear(5, 1), nn.MSELoss(), (INPUTS, VALUES[:, 0]), r"\[7, 1\] for .* \[7\].*broadc"),
        (nn.Linear(5, 1), nn.MSELoss(), (INPUTS[:1], VALUES[:1, 0]), "broadcast"),
        (nn.Linear(5, 1), nn.MSELoss(), (INPUTS, LABELS), "broadcast"),
        (nn.Linear(5, 3), nn.MSELoss(), (INPUTS[:3], LABELS[:3]), "broadcast"),
        (nn.Linear(5, 3), nn.L1Loss(), (INPUTS, VALUES[:, :1]), "broadcast"),
        (nn.Linear(5, 1), lambda x, y: x - y, (INPUTS, VALUES[:, 0]), "broadcast"),
        (nn.Linear(5, 3), CE, (INPUTS, LABELS[:, None]), "classes added as dimension 1"),
        (nn.GRU(5, 3), nn.MSELoss(), (INPUTS, VALUES), "GRU returned a tuple"),
        (nn.Linear(5, 3), lambda x, y: 1.0, (INPUTS, VALUES), "returned a float"),
        (nn.Linear(5, 3), CE, {"input": INPUTS, "targets": LABELS}, "Did you mean 'input'"),
        (nn.Linear(5, 3), CE, INPUTS, r"must be \(inputs, targets\)"),
        (nn.Linear(5, 3), CE, (INPUTS, ("cat", "dog")), "numeric targets"),
        (nn.Linear(5, 3), "mse", (INPUTS, VALUES), "cannot be called"),
        ("mlp", CE, (INPUTS, LABELS), r"must build an nn\.Module"),
    ],
)
def test_mistakes(network, loss, batch, message):
    with pytest.raises(UserError, match=message):
        rows = (model := Supervised(network, loss))(batch)
        model.batch_loss(rows)


def noisy_mean(outputs, targets):
    return F.mse_loss(outputs + torch.randn_like(outputs), targets)


@pytest.mark.parametrize(("loss", "reduction"), [(sum_with_offset, "sum"), (noisy_mean, "mean")])
def test_a_loss_that_is_neither_can_be_stated(loss, reduction):
    network, batch = nn.Linear(2, 1), (torch.randn(5, 2), torch.randn(5, 1))
    torch.manual_seed(0)
    expected = loss(network(batch[0]), batch[1]) * (5 if reduction == "mean" else 1)
    torch.manual_seed(0)
    assert Supervised(network, loss, reduction=reduction)(batch)["loss"] == expected


def test_a_float64_network_has_a_float64_loss():
    network, weights = nn.Linear(5, 3).double(), WEIGHTS.tolist()
    model = Supervised(network, nn.CrossEntropyLoss(), class_weights=weights)
    expected = CE(network(INPUTS.double()), LABELS, WEIGHTS.double())
    found = over_micro_batches(model, INPUTS, LABELS)["loss"]
    torch.testing.assert_close(found, expected, rtol=1e-14, atol=0)


def test_class_weights_are_settings_that_no_stored_weights_replace():
    for loss in (nn.CrossEntropyLoss(WEIGHTS), nn.BCEWithLogitsLoss(pos_weight=WEIGHTS)):
        saved = Supervised(nn.Linear(5, 3), loss).state_dict()
        assert list(saved) == ["network.weight", "network.bias"]


@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: [x], lambda x: [x, x], lambda x: {"inputs": x}]
)
def test_predictions_need_no_targets(form):
    network, x = nn.Linear(4, 3), torch.randn(5, 4)
    classes = Supervised(network, nn.CrossEntropyLoss()).predict_step(form(x))
    assert torch.equal(classes["prediction"], network(x).argmax(1))
    assert torch.equal(classes["probabilities"], network(x).softmax(1))
    values = Supervised(network, nn.MSELoss()).predict_step(form(x))
    assert torch.equal(values["prediction"], network(x))
