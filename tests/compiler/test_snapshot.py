"""`summary` and `health` leave no trace."""

import contextlib

import pytest

import minidl
from minidl import nn
from minidl.core import observers
from minidl.explain import health, summary

INSPECTIONS = {
    "summary": lambda model: summary(model, (4, 3)),
    "summary of one": lambda model: summary(model, (1, 3)),
    "timed summary": lambda model: summary(model, (4, 3), timed=True),
    "health": lambda model: health(model, minidl.ones(4, 3), [0, 1, 0, 1]),
}
each_inspection = pytest.mark.parametrize("inspect", INSPECTIONS.values(), ids=INSPECTIONS)


class Restless(nn.Module):
    def __init__(self):
        self.body = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1D(2), nn.Dropout(), nn.ReLU())
        self.calls, self.seen, self.fails = 0, [], False

    def forward(self, x):
        self.calls += 1
        self.seen.append(x.shape)
        self.body[0].bias.data += 1
        y = self.body(x)
        if self.fails:
            raise KeyError("on purpose")
        return y


def everything(model):
    return (
        {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        [(id(p.data), id(p.grad), p.grad.tolist()) for p in model.parameters()],
        [(module.training, module._hooks) for module in model.modules()],
        (model.calls, list(model.seen), minidl.get_rng_state(), observers.state.active),
    )


@each_inspection
@pytest.mark.parametrize("fails", [False, True])
def test_nothing_changes(inspect, fails, backend):
    model = Restless()
    model(minidl.randn(4, 3)).sum().backward()
    model.body[3].eval().register_forward_hook(lambda *_: None)
    model.fails = fails
    before = everything(model)
    with pytest.raises(KeyError) if fails else contextlib.nullcontext():
        inspect(model)
    assert everything(model) == before


@each_inspection
def test_a_pending_backward_pass_still_runs(inspect):
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1D(2))
    loss = model.eval()(minidl.ones(4, 3)).sum()
    inspect(model.train())
    loss.backward()
    assert model[1].bias.grad.tolist() == [4, 4]
