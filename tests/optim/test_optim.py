"""Optimisers, schedules and clipping: by themselves, and step for step against PyTorch."""

import copy
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minidl
from minidl import nn, optim

OPTIMISERS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.05, "betas": (0.7, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.05, "weight_decay": 0.3}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "eps": 0.01, "momentum": 0.5, "centered": True, "weight_decay": 1}),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.7, "eps": 0.01, "weight_decay": 0.1}),
]
STEP = ("StepLR", {"step_size": 7, "gamma": 0.5})
COSINE = ("CosineAnnealingLR", {"T_max": 20, "eta_min": 0.001})
CYCLE = ("OneCycleLR", {"max_lr": [0.1, 0.03], "total_steps": 50})
SCHEDULES = [
    [STEP],
    [COSINE],
    [("CosineAnnealingLR", {"T_max": 1})],
    [CYCLE],
    [("OneCycleLR", {"max_lr": 0.1, "epochs": 5, "steps_per_epoch": 10, "pct_start": 0.25})],
    [("OneCycleLR", CYCLE[1] | {"anneal_strategy": "linear", "cycle_momentum": False})],
    [STEP, COSINE],
    [COSINE, STEP],
    [CYCLE, COSINE],
]


def trajectory(library, optimiser, schedules=(), *, restart_at=None, by_hand=False):
    """The parameters and rates over 50 steps. `library` is minidl or torch."""
    rng = np.random.default_rng(0)
    params = [library.tensor(rng.normal(size=s), requires_grad=True) for s in [(3, 2), (), (4,)]]

    def build():
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.02}]
        built = getattr(library.optim, optimiser[0])(groups, **optimiser[1])
        module = getattr(library.optim, "lr_scheduler", library.optim)
        return [built, *[getattr(module, name)(built, **options) for name, options in schedules]]

    parts, history = build(), []
    for step in range(50):
        if by_hand and step in (11, 25):
            parts[0].param_groups[0]["lr"] *= 0.3
        if step == restart_at:
            states, parts = [part.state_dict() for part in parts], build()
            parts[0].load_state_dict(states[0])
            for part, state in list(zip(parts, states, strict=True))[:0:-1]:
                part.load_state_dict(json.loads(json.dumps(state)))
        parts[0].zero_grad()
        used = params if step % 5 else params[:2]  # a parameter without a gradient sits out
        sum(((p * rng.normal()).sin() + p * p).sum() for p in used).backward()
        for part in parts:
            part.step()
        rates = [group["lr"] for group in parts[0].param_groups]
        history.append(np.concatenate([rates, *[np.ravel(p.tolist()) for p in params]]))
    return np.array(history)


@pytest.mark.peers
@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_optimisers_follow_torch(optimiser, backend):
    expected = trajectory(pytest.importorskip("torch"), optimiser, by_hand=True)
    assert_allclose(trajectory(minidl, optimiser, by_hand=True), expected, rtol=1e-9, atol=1e-12)


@pytest.mark.peers
@pytest.mark.parametrize("schedules", SCHEDULES)
@pytest.mark.parametrize("optimiser", [OPTIMISERS[1], OPTIMISERS[5], OPTIMISERS[7]])
@pytest.mark.parametrize("by_hand", [False, True])
def test_schedules_follow_torch(optimiser, schedules, by_hand):
    expected = trajectory(pytest.importorskip("torch"), optimiser, schedules, by_hand=by_hand)
    ours = trajectory(minidl, optimiser, schedules, by_hand=by_hand, restart_at=25)
    assert_allclose(ours, expected, rtol=1e-8, atol=1e-11)


@pytest.mark.parametrize(
    ("optimiser", "schedules"),
    [(each, []) for each in OPTIMISERS] + [(OPTIMISERS[4], each) for each in SCHEDULES],
)
def test_a_restart_changes_no_bit(optimiser, schedules):
    straight = trajectory(minidl, optimiser, schedules, by_hand=True)
    restarted = trajectory(minidl, optimiser, schedules, by_hand=True, restart_at=25)
    assert restarted.tolist() == straight.tolist()


@pytest.mark.parametrize(("name", "options"), OPTIMISERS)
def test_float32_stays_float32_and_the_gradient_is_left_alone(name, options):
    p = nn.Parameter([1.0, 2.0])
    optimizer = getattr(optim, name)([p], **options | {"lr": np.float64(0.1)})
    (p / np.sqrt(4)).sum().backward()
    optimizer.step()
    state = optimizer.state_dict()["state"][0]
    snapshot = repr(state)
    optimizer.step()
    buffers = [x for x in state.values() if isinstance(x, minidl.Tensor)]
    assert all(x.dtype == np.float32 for x in [p, p.grad, *buffers])
    assert p.grad.tolist() == [0.5, 0.5] and repr(state) == snapshot


def test_the_state_follows_a_converted_or_copied_model():
    model = nn.Linear(1, 1)
    optimizer = optim.Adam(model.parameters())
    model([[1.0]]).backward()
    optimizer.step()
    twin, twin_optimizer = copy.deepcopy((model.astype("float64"), optimizer))
    optimizer.step(), twin_optimizer.step()
    assert optimizer.state[model.weight]["exp_avg"].dtype == np.float64
    assert twin.weight.item() == model.weight.item()


def test_a_group_added_later_is_scheduled():
    optimizer = optim.SGD([nn.Parameter(1.0)], lr=1)
    schedule = optim.StepLR(optimizer, 1, gamma=0.5)
    optimizer.add_param_group({"params": nn.Parameter(1.0), "lr": 4})
    schedule.step()
    assert schedule.get_last_lr() == [0.5, 2]


def test_a_users_optimiser_may_have_any_settings():
    class Signs(optim.Optimizer):
        def update(self, param, grad, group):
            param.data[...] -= group["lr"] * getattr(np, group["rule"])(grad)

    p = nn.Parameter([3.0])
    (p * p).backward()
    Signs([p], lr=0.5, rule="sign").step()
    assert p.item() == 2.5


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("SGD([])", ValueError, "no parameters"),
        ("SGD(p)", TypeError, "list"),
        ("SGD({p})", TypeError, "list"),
        ("SGD([p, p])", ValueError, "twice"),
        ("SGD([p * 2])", ValueError, "leaves"),
        ("SGD([{'lr': 1}])", TypeError, "params"),
        ("SGD([p], lr=-1)", ValueError, "lr"),
        ("SGD([p], lr=float('nan'))", ValueError, "lr"),
        ("SGD([p], lr='0.1')", TypeError, "lr"),
        ("SGD([p], nesterov=True)", ValueError, "momentum"),
        ("Adam([p], betas=(0.9, 1))", ValueError, "betas"),
        ("Adam([p], betas=0.9)", ValueError, "two numbers"),
        ("Adam([p]).load_state_dict(SGD([p]).state_dict())", ValueError, "another kind"),
        ("SGD([p]).load_state_dict(SGD([p, p.detach()]).state_dict())", ValueError, "groups"),
        ("StepLR(SGD([p]), 0)", ValueError, "step_size"),
        ("StepLR(SGD([p]), 1, gamma=-1)", ValueError, "gamma"),
        ("StepLR([p], 1)", TypeError, "optimiser"),
        ("OneCycleLR(SGD([p]), 0.1)", ValueError, "total_steps"),
        ("OneCycleLR(Adadelta([p]), 0.1, 5)", ValueError, "cycle_momentum"),
        ("[s.step() for s in [OneCycleLR(SGD([p]), 0.1, 2)] * 3]", ValueError, "more than its 2"),
        ("clip_grad_norm([p], -1)", ValueError, "max_norm"),
    ],
)
def test_errors_name_the_cause(text, error, words):
    with pytest.raises(error, match=words):
        eval(text, vars(optim) | {"p": nn.Parameter([1.0])})


@pytest.mark.parametrize(("grad", "error"), [(minidl.ones(1), ValueError), (np.ones(2), TypeError)])
def test_a_bad_gradient_stops_the_step_before_anything_moves(grad, error):
    first, second = nn.Parameter([1.0]), nn.Parameter([1.0, 2.0])
    first.grad, second.grad = minidl.ones(1), grad
    with pytest.raises(error, match="SGD"):
        optim.SGD([first, second]).step()
    assert first.item() == 1


@pytest.mark.parametrize(
    ("max_norm", "norm_type", "norm"), [(1, 2, 5), (9, 2, 5), (2, 1, 7), (2, np.inf, 4)]
)
def test_clip_grad_norm(max_norm, norm_type, norm):
    a, b, idle = nn.Parameter([0.0]), nn.Parameter([0.0]), nn.Parameter([0.0])
    (3 * a - 4 * b).backward()
    assert optim.clip_grad_norm(iter([a, b, idle]), max_norm, norm_type).item() == norm
    scale = min(1, max_norm / norm)
    assert_allclose([a.grad.item(), b.grad.item()], [3 * scale, -4 * scale], rtol=1e-5)


def test_a_parameter_that_changed_its_shape_is_refused(backend):
    p = nn.Parameter(minidl.ones(2))
    optimizer = optim.Adam([p])
    p.grad = minidl.ones(2)
    optimizer.step()
    p.data, p.grad = minidl.ones(500), minidl.ones(500)
    with pytest.raises(ValueError, match=r"from \(2,\) to \(500,\)"):
        optimizer.step()


@pytest.mark.parametrize(
    ("size", "dtype", "norm_type"),
    [(1e19, "float32", 2), (1e200, "float64", 2), (1e4, "float16", 2), (1e6, "float32", 9)],
)
def test_clipping_does_not_overflow_on_the_way(size, dtype, norm_type):
    p = minidl.zeros(2, dtype=dtype, requires_grad=True)
    p.grad = minidl.tensor([3 * size, 4 * size], dtype)
    norm, expected = optim.clip_grad_norm(p, 1, norm_type), np.linalg.norm([3, 4], norm_type)
    assert norm.dtype == dtype and norm.item() == pytest.approx(expected * size, rel=1e-3)
    assert_allclose(p.grad.numpy(), [3 / expected, 4 / expected], rtol=1e-3)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: optim.SGD(p, 0.1, momentum=0.9, dampening=0.2, weight_decay=0.1),
        lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True),
        lambda p: optim.SGD(p, 0.1),
        lambda p: optim.Adam(p, 0.1, eps=0.01, weight_decay=0.1),
        lambda p: optim.AdamW(p, 0.1, (0.5, 0.8), weight_decay=0.1),
    ],
)
def test_a_fused_step_is_the_plain_update(make, backend):
    class Overriding(minidl.Backend):
        def sgd_step(self, *arguments):
            super().sgd_step(*arguments)

        def adam_step(self, *arguments):
            super().adam_step(*arguments)

    def train(choice):
        with minidl.use_backend(choice):
            params = [minidl.arange(n, requires_grad=True) for n in (3, 700)]
            optimizer = make(params)
            for _ in range(5):
                optimizer.zero_grad()
                sum((p / 100).sin().sum() * 50 for p in params).backward()
                optimizer.step()
            return np.concatenate([p.numpy() for p in params])

    for choice in (backend, Overriding()):
        assert_allclose(train(choice), train("plain"), rtol=1e-6, atol=1e-6)
