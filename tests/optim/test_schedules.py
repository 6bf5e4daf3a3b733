"""Schedules beside PyTorch's, their saved state, and the running average of weights."""

import pytest
from numpy.testing import assert_allclose

import minidl
from minidl import nn, optim

SCHEDULES = [
    "LambdaLR(o, lambda step: 1 / (1 + step))",
    "LambdaLR(o, [lambda step: 0.9**step, lambda step: step / 10])",
    "LinearLR(o)",
    "LinearLR(o, 1.0, 0.0, 7)",
    "MultiStepLR(o, [0, 3, 3, 8], 0.5)",
    "ExponentialLR(o, 0.8)",
    "SequentialLR(o, [LinearLR(o, 0.1, total_iters=4), CosineAnnealingLR(o, 16)], [4])",
    "SequentialLR(o, [ExponentialLR(o, 0.5), LinearLR(o), StepLR(o, 2)], [3, 10])",
    "ReduceLROnPlateau(o, patience=1)",
    "ReduceLROnPlateau(o, 'max', 0.5, 0, 0.6, 'abs', cooldown=2, min_lr=[0.03, 0])",
]
METRICS = [5, 4, 4, 4, 4.5, 3, 3, 3.5, 9, 9, 9, 9, 2, 2, 2, 2, 2, 2]


def build(text, module=optim, names=None, tensor=minidl.tensor):
    groups = [{"params": [tensor([1.0], requires_grad=True)], "lr": lr} for lr in (0.1, 0.7)]
    return eval(text, vars(names or module) | {"o": module.SGD(groups, lr=1)})


def rates(schedule, metrics):
    found = []
    for metric in metrics:
        found.append([group["lr"] for group in schedule.optimizer.param_groups])
        schedule.optimizer.step()
        schedule.step(*[metric] * ("Plateau" in type(schedule).__name__))
    return found


@pytest.mark.peers
@pytest.mark.parametrize("text", SCHEDULES)
def test_pytorchs_rates(text):
    torch = pytest.importorskip("torch")
    theirs = build(text, torch.optim, torch.optim.lr_scheduler, torch.tensor)
    assert_allclose(rates(build(text), METRICS), rates(theirs, METRICS), atol=1e-15)


@pytest.mark.parametrize("text", [*SCHEDULES, "StepLR(o, 3)", "OneCycleLR(o, 1.0, 30)"])
@pytest.mark.parametrize("stop", [2, 7])
def test_a_saved_schedule_goes_on_as_if_unbroken(tmp_path, text, stop):
    first, second = build(text), build(text)
    before = rates(first, METRICS[:stop])
    minidl.save(first.state_dict(), tmp_path / "state")
    second.load_state_dict(minidl.load(tmp_path / "state"))
    assert before + rates(second, METRICS[stop:]) == rates(build(text), METRICS)


def test_a_state_from_before_it_named_its_class_loads():
    schedule = build("StepLR(o, 3)")
    old = {"step_size": 2, "gamma": 0.5, "last_epoch": 1, "base_lrs": [1, 2], "lrs": [1, 2]}
    schedule.load_state_dict(old)
    assert rates(schedule, range(2)) == [[1, 2], [0.5, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("LambdaLR(o, 0.5)", "lr_lambda"),
        ("LambdaLR(o, lambda step: -1)", "lr_lambda's result"),
        ("LinearLR(o, 0)", "start_factor"),
        ("MultiStepLR(o, 3)", "milestones"),
        ("MultiStepLR(o, [0.5])", "milestones"),
        ("ExponentialLR(o, -1)", "gamma"),
        ("SequentialLR(o, [LinearLR(o)], [3])", "milestones"),
        ("SequentialLR(o, [LinearLR(o), ReduceLROnPlateau(o)], [3])", "no metric"),
        ("ReduceLROnPlateau(o, 'lowest')", "mode"),
        ("ReduceLROnPlateau(o, factor=2)", "factor"),
        ("OneCycleLR([], 0.1, 10)", "OneCycleLR: expected an optimiser"),
        ("LambdaLR([], [abs])", "LambdaLR: expected an optimiser"),
        ("EMA(o, 0.9)", "expected a Module"),
    ],
)
def test_bad_arguments_are_named(text, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(text)


def test_fit_hands_the_loss_to_a_plateau_schedule():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    optimizer = optim.SGD(model.parameters(), 0.001)
    schedule = optim.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
    data = minidl.data.Dataset(minidl.rand(8, 1, 2, 2).numpy(), [0, 1] * 4)
    history = minidl.fit(model, data, optimizer, epochs=3, schedule=schedule, progress=False)
    assert (schedule.best, schedule.get_last_lr()) == (history[0]["loss"], [pytest.approx(1e-5)])


@pytest.mark.parametrize("wrap", [lambda model: model, minidl.compile])
def test_ema_averages_weights_and_copies_statistics(wrap):
    model, x = wrap(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1D(3))), minidl.randn(5, 2)
    ema, expected = optim.EMA(model, 0.75), model[0].weight.numpy()
    for _ in range(3):
        model(x)
        nn.init.normal_(model[0].weight)
        ema.update()
        expected = 0.75 * expected + 0.25 * model[0].weight.numpy()
        assert not ema.model(x).requires_grad
    assert_allclose(ema.model[0].weight.numpy(), expected, atol=1e-6)
    assert ema.model[1].running_mean.tolist() == model[1].running_mean.tolist()
    assert model.training and model[0].weight.requires_grad
    other = optim.EMA(model, 0.1)
    other.load_state_dict(ema.state_dict())
    assert (other.decay, other.model(x).tolist()) == (0.75, ema.model(x).tolist())
