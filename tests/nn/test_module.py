"""What a Module owns, and the layers that have no windows."""

import copy
import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minidl
from minidl import nn, optim


class Nested(nn.Module):
    def __init__(self):
        self.steps = [nn.Linear(2, 2), nn.Dropout()]
        self.heads = {"a": (nn.Linear(2, 1, bias=False),), "again": self.steps[0]}
        self.shift = minidl.zeros(2)
        self._scratch = minidl.zeros(1)

    def forward(self, x):
        self.hidden = self.steps[0](x + self.shift)
        return self.heads["a"][0](self.steps[1](self.hidden))


def values(model):
    return {name: x.tolist() for name, x in model.state_dict().items()}


def test_members_are_found_inside_containers():
    model = Nested()
    model(minidl.ones(1, 2))
    names = ["steps.0.weight", "steps.0.bias", "heads.a.0.weight"]
    assert [name for name, _ in model.named_parameters()] == names
    assert list(model.state_dict()) == [*names, "heads.again.weight", "heads.again.bias", "shift"]
    assert [name for name, _ in model.named_buffers()] == ["shift"]


def test_what_forward_keeps_is_no_buffer_but_a_buffer_that_it_replaces_still_is():
    class Remembering(nn.Module):
        def __init__(self):
            self.total, self.last = minidl.zeros(1), None

        def forward(self, x):
            self.total, self.last, self.parts = self.total + x, x, [x]
            self.norm = nn.BatchNorm1D(1, affine=False)

    model = Remembering()
    model(minidl.ones(1)), model(minidl.ones(1))
    model.added = minidl.ones(1)
    assert {name.split(".")[0] for name in values(model)} == {"total", "norm", "added"}


def test_layers_in_a_list_are_trained_converted_and_switched():
    model = Nested().eval()
    before, optimizer = values(model), optim.SGD(model.parameters(), lr=0.1)
    model(minidl.ones(3, 2)).sum().backward()
    assert model.to("cpu").astype("float64") is model and not model.steps[1].training
    optimizer.step()
    assert [name for name in before if values(model)[name] == before[name]] == ["shift"]
    tensors = [model.shift, *model.parameters(), *[p.grad for p in model.parameters()]]
    assert all(x.dtype == np.float64 for x in tensors)
    model.zero_grad()
    assert all(p.grad is None for p in model.parameters())


def test_train_reaches_an_overridden_train():
    class FrozenStatistics(nn.Module):
        def __init__(self):
            self.norm, self.dropout = nn.BatchNorm1D(2), nn.Dropout()

        def train(self, mode=True):
            super().train(mode)
            self.norm.eval()
            return self

    model = nn.Sequential(nn.Sequential(block := FrozenStatistics())).eval().train()
    assert model.training and block.dropout.training and not block.norm.training
    with pytest.raises(TypeError, match="True or False"):
        model.train([1, 2])


def test_a_link_back_to_the_owner_is_harmless():
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].owner = model
    assert list(model.eval().state_dict()) == ["0.weight", "0.bias"] and not model[0].training
    assert "Linear" in repr(model)


def test_modules_that_compare_equal_are_still_two():
    @dataclasses.dataclass
    class Block(nn.Module):
        width: int

    outer = Block(2)
    outer.inner = Block(2)
    outer.inner.weight = nn.Parameter([1.0])
    assert list(outer.state_dict()) == ["inner.weight"]


def test_a_state_dict_is_a_snapshot_and_loads_in_place():
    model = nn.Linear(2, 3)
    weight, state, before = model.weight, model.state_dict(), values(model)
    weight.data[...] = 0
    model.load_state_dict({name: x.numpy().astype("float64") for name, x in state.items()})
    assert values(model) == before and model.weight is weight and weight.dtype == np.float32
    model.load_state_dict(state)
    state["weight"][...] = 0
    assert values(model) == before


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"1.weight": np.ones((1, 2))}, ValueError, r"1.weight.*\(1, 2\).*\(3, 2\)"),
        ({"1.bias": "text"}, TypeError, "1.bias"),
        ({"extra": np.ones(1)}, KeyError, "extra"),
        ({"1.bias": None}, KeyError, "1.bias"),
    ],
)
def test_loading_is_all_or_nothing(change, error, words):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3))
    before, state = values(model), {name: x * 0 for name, x in model.state_dict().items()} | change
    with pytest.raises(error, match=words):
        model.load_state_dict({name: x for name, x in state.items() if x is not None})
    assert values(model) == before


@pytest.mark.parametrize(
    "change", [lambda m: m.load_state_dict(m.state_dict()), lambda m: m.astype("float64")]
)
def test_loading_or_converting_spoils_a_pending_backward(change):
    model = nn.Linear(2, 2)
    y = model(minidl.ones(1, 2, requires_grad=True)).sum()
    change(model)
    with pytest.raises(RuntimeError, match="changed in place"):
        y.backward()


def test_a_wrong_dtype_names_the_fix_but_plain_arrays_fit_in():
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="astype"):
        model(minidl.ones(1, 2, dtype="float64"))
    assert model(np.ones((1, 2))).dtype == np.float32
    with pytest.raises(TypeError, match="float"):
        model.astype("int32")


def test_hooks_see_and_replace_values_until_removed():
    model, seen = nn.Sequential(nn.Identity()), []
    hook = model[0].register_forward_hook(lambda *call: seen.append(call))
    with (
        model[0].register_forward_pre_hook(lambda module, args: args[0] + 1),
        model.register_forward_hook(lambda module, args, output: output * 10),
    ):
        assert model(1) == 20
    hook.remove()
    assert model(1) == 1 and seen == [(model[0], (2,), 2)]


def test_a_deep_copy_shares_nothing_but_keeps_ties_and_hooks():
    model, seen = Nested(), []
    model.register_forward_hook(lambda module, *_: seen.append(module))
    model(minidl.ones(1, 2))
    before, twin = values(model), copy.deepcopy(model)
    assert twin.heads["again"] is twin.steps[0] and values(twin) == before
    twin.eval()(minidl.ones(1, 2)).sum().backward()
    optim.SGD(twin.parameters(), lr=1).step()
    assert values(model) == before != values(twin) and seen == [model, twin]


def test_sequential_is_a_list_of_layers():
    model = nn.Sequential(nn.Flatten(), nn.Linear(6, 4, bias=False)).append(nn.Dropout(0.2))
    assert len(model) == 3 and list(model[1:]) == [model[1], model[-1]]
    assert repr(model).splitlines() == [
        "Sequential(",
        "  0: Flatten()",
        "  1: Linear(6, 4, bias=False)",
        "  2: Dropout(p=0.2)",
        ")",
    ]
    with pytest.raises(TypeError, match="instances"):
        nn.Sequential([nn.ReLU()])
    with pytest.raises(TypeError, match="instances"):
        model[0] = nn.ReLU


LAYERS = """Linear(4,5) Flatten() Flatten(0,1) Unflatten(-1,(2,-1)) BatchNorm1D(3) LayerNorm((3,4))
Dropout() Identity() ReLU() LeakyReLU() GELU() SiLU() Sigmoid() Tanh() Softmax() LogSoftmax(1)"""


@pytest.mark.parametrize("text", LAYERS.split())
@pytest.mark.parametrize("batch", [2, 0])
def test_output_shape_is_the_real_shape(text, batch):
    layer = eval(text, dict(vars(nn)))
    assert layer.output_shape((batch, 3, 4)) == layer(minidl.randn(batch, 3, 4)).shape
    assert repr(eval(repr(layer), dict(vars(nn)))) == repr(layer)


def test_batch_norm_on_one_value_is_refused_and_changes_nothing():
    layer = nn.BatchNorm1D(3)
    before = values(layer)
    with pytest.raises(ValueError, match="more than one value"):
        layer(minidl.ones(1, 3))
    assert values(layer) == before and layer.eval()(minidl.ones(1, 3)).shape == (1, 3)


def test_dropout_keeps_the_mean_and_rests_in_eval():
    layer, x = nn.Dropout(0.25), minidl.ones(20000)
    assert_allclose(np.unique(layer(x)), [0, 4 / 3], rtol=1e-6)
    assert layer(x).mean().item() == pytest.approx(1, abs=0.02)
    assert layer.eval()(x).tolist() == x.tolist()


def test_softmax_cannot_overflow():
    logits = minidl.tensor([[-1000.0, 1000.0]], requires_grad=True)
    loss = -nn.LogSoftmax()(logits)[0, 0]
    loss.backward()
    assert loss.item() == 2000 and logits.grad.tolist() == [[-1, 1]]


def test_a_weight_that_would_stop_training_gets_a_warning(recwarn):
    for replace in (lambda w: w * 0.1, lambda w: minidl.randn(2, 4, requires_grad=True), np.array):
        layer = nn.Linear(4, 2)
        with pytest.warns(UserWarning, match=r"Linear.weight.*nn.Parameter.*weight.data"):
            layer.weight = replace(layer.weight)
    layer = nn.Linear(4, 2)
    with pytest.warns(UserWarning, match="scales"):
        layer.scales = [minidl.ones(1, requires_grad=True)]
    layer.weight, layer.bias, layer.mask = nn.Parameter(layer.weight * 0.1), None, minidl.ones(2)
    with minidl.no_grad():
        layer.weight *= 2
    assert not recwarn and layer.parameters() == [layer.weight]
