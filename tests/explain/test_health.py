import functools
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import minidl
import minidl.nn.functional as F
from minidl import nn
from minidl.explain import health

LABELS = np.arange(16) % 2


def mlp(activation=nn.ReLU, depth=1):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(8, 8), activation())]
    return nn.Sequential(*hidden, nn.Linear(8, 2))


def problems(model, x=None, **options):
    x = minidl.randn(16, 8) if x is None else x
    return {name: kind for kind, name in health(model, x, LABELS, **options).problems}


def test_a_sound_model_has_its_gradients_measured(backend, rng):
    model = nn.Sequential(
        nn.Conv2D(1, 4, 3), nn.BatchNorm2D(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2)
    )
    x = rng.normal(size=(16, 1, 5, 5))  # float64, as NumPy makes it
    report = health(model, x, LABELS)
    assert report.problems == [] and "No problems found." in str(report)
    loss = F.cross_entropy(model(minidl.tensor(x, "float32")), LABELS)
    loss.backward()
    assert report.loss == pytest.approx(loss.item())
    expected = np.sqrt((model[0].weight.grad.numpy() ** 2).mean())
    assert report.gradients[0].grad_rms == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(5, 4), (8, 5)),
        (lambda: nn.Linear(5, 4), (8, 3, 5)),
        (lambda: nn.Conv2D(2, 4, 3), (8, 2, 5, 5)),
        (lambda: nn.Conv2D(2, 4, 3, data_format="NHWC"), (8, 5, 5, 2)),
    ],
)
def test_dead_units_are_features_or_channels(layer, shape, backend):
    model = nn.Sequential(layer(), nn.Dropout(0.1), nn.ReLU())
    model[0].bias.data = [9.0, -9.0, 9.0, -9.0]
    report = health(model, minidl.rand(*shape), None, lambda output, _: output.mean())
    assert report.units == [("2: ReLU", 4, [1, 3])]
    assert report.problems == [("dead units", "2: ReLU")]
    assert "2 of 4" in str(report)


def test_repeated_and_functional_relus_and_unused_parameters():
    class Net(nn.Module):
        def __init__(self):
            self.used, self.unused, self.frozen = nn.Linear(8, 2), nn.Linear(1, 1), nn.Linear(8, 8)
            self.relu = nn.ReLU()

        def forward(self, x):
            return self.used(self.relu(F.relu(self.relu(self.frozen(x)))))

    model = Net()
    for parameter in model.frozen.parameters():
        parameter.requires_grad = False
    assert problems(model) == {"unused.weight": "no gradient", "unused.bias": "no gradient"}
    first, second, third = (use.name for use in health(model, minidl.ones(16, 8), LABELS).units)
    assert (first, third) == ("relu: ReLU (use 1)", "relu: ReLU (use 2)")
    assert second.startswith("relu at test_health.py:")


def test_vanishing_gradients():
    found = problems(mlp(nn.Sigmoid, depth=10))
    assert found["0.weight"] == "vanishing" and "20.weight" not in found


def test_exploding_gradients():
    x = 1e5 * minidl.randn(16, 8)
    causes = {"0: Linear": "unscaled input", "loss": "high loss"}
    assert problems(mlp(), x) == causes | {"0.weight": "exploding", "2.weight": "exploding"}
    assert problems(mlp(), x, exploding=1e9) == causes


def test_zero_weights_give_zero_gradients():
    model = mlp(nn.Tanh)
    model[2].weight.data *= 0
    assert problems(model) == {"0.weight": "zero gradient", "0.bias": "zero gradient"}


def test_nan_is_reported():
    found = problems(mlp(), minidl.full((16, 8), np.nan))
    assert found["loss"] == found["2.weight"] == "not finite"


def test_a_detached_loss_reaches_no_parameter():
    found = problems(nn.Linear(8, 2), loss=lambda output, _: output.detach().sum())
    assert found == {"weight": "no gradient", "bias": "no gradient"}


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"one element, got shape \(16, 2\)"):
        problems(mlp(), loss=lambda output, _: output)
    with pytest.raises(ValueError, match="dead=50"):
        problems(mlp(), dead=50)
    with pytest.raises(ValueError, match="empty"):
        problems(mlp(), minidl.ones(0, 8))


def deep(activation, depth, std=None):
    hidden = [x for _ in range(depth) for x in (nn.Linear(100, 100), activation())]
    model = nn.Sequential(*hidden, nn.Linear(100, 2))
    for name, parameter in model.named_parameters():
        if std is not None and name.endswith("weight"):
            nn.init.normal_(parameter, std=std)
    return health(model, minidl.randn(16, 100), LABELS)


def test_large_weights_saturate_tanh():
    report = deep(nn.Tanh, 4, std=1)
    assert {("saturated", "3: Tanh"), ("weights too large", "2.weight")} <= set(report.problems)
    assert 0.7 < report.signals[3].saturated < 0.85


def test_five_default_sigmoid_layers_lose_their_gradient():
    report = deep(nn.Sigmoid, 5)
    assert ("vanishing", "0: Linear") in report.problems and "ReLU" in str(report)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_small_weights_are_named_as_the_cause(activation):
    report = deep(activation, 10, std=0.01)
    expected = {("weights too small", "0.weight"), ("vanishing", "0.weight")}
    assert expected | {("vanishing signal", "10: Linear")} <= set(report.problems)
    assert "initialisation" in str(report) and "or ReLU" not in str(report)


def test_a_growing_signal():
    assert ("exploding signal", "8: Linear") in deep(nn.ReLU, 5, std=1).problems


def test_sound_networks_have_no_problems():
    assert deep(nn.ReLU, 10, std=0.02**0.5).problems == deep(nn.Tanh, 10, std=0.1).problems == []


@functools.cache
def digits():
    x, y = next(iter(minidl.data.DataLoader(minidl.data.load("sample")[0], 32)))
    return x.numpy(), y.numpy()


def kinds(model, scale=1, **options):
    x, y = digits()
    return {problem.kind for problem in health(model, scale * x, y, **options).problems}


def cnn(*last):
    features = nn.Conv2D(1, 8, 5, stride=3), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(512, 10), *last)


@pytest.mark.slow
@pytest.mark.parametrize("name", minidl.models.MODELS)
def test_no_false_alarm_on_a_built_in_model_fresh_or_trained(name):
    model = minidl.models.build(name)
    assert kinds(model) == kinds(model.eval()) == set()
    train = minidl.data.load("sample")[0].split(0.9)[0]
    model[0].adapt(train)
    minidl.fit(model, train, minidl.optim.Adam(model.parameters(), 0.005), progress=False)
    assert kinds(model.train()) == set()


@pytest.mark.parametrize("name", ["small", "lenet"])  # with BatchNorm, and without
def test_badly_scaled_pixels_are_named_at_the_first_weights(name):
    model = minidl.models.build(name)
    assert "unscaled input" in kinds(model, 255) and "faint input" in kinds(model, 1 / 255)
    model[0].std *= 255  # now the model scales them itself
    assert kinds(model, 255) == set()


@pytest.mark.parametrize("name", ["small", "lenet"])
@pytest.mark.parametrize(
    ("fill", "kind"),
    [
        (nn.init.normal_, "weights too large"),
        (nn.init.uniform_, "weights too large"),
        (lambda weight: nn.init.constant_(weight, 0.02), "identical filters"),
        (nn.init.kaiming_normal_, None),
    ],
)
def test_a_bad_initialisation_is_named(name, fill, kind):
    model = minidl.models.build(name)
    for weight in (p for p in model.parameters() if p.ndim > 1):
        fill(weight)
    found = kinds(model)
    assert (kind in found if kind else not found) and "weights too small" not in found


@pytest.mark.parametrize(
    ("layer", "shape", "axis"),
    [
        (lambda: nn.Conv2D(3, 4, 2), (16, 3, 3, 3), 0),
        (lambda: nn.ConvTranspose2D(3, 4, 2), (16, 3, 1, 1), 1),
        (lambda: nn.Linear(3, 4), (16, 4, 3), 0),
    ],
)
def test_identical_filters_are_told_from_identical_channels(layer, shape, axis):
    for repeated, expected in (axis, {"0.weight": "identical filters"}), (1 - axis, {}):
        model = nn.Sequential(layer(), nn.Tanh(), nn.Flatten(), nn.Linear(16, 2))
        weight = model[0].weight.numpy()
        model[0].weight.data = np.broadcast_to(weight.take([0], repeated), weight.shape).copy()
        assert problems(model, minidl.randn(*shape)) == expected


def test_what_stands_between_the_scores_and_the_loss():
    def by_hand(scores, y):
        return F.cross_entropy(scores.exp() / scores.exp().sum(1, keepdims=True), y)

    assert kinds(cnn(nn.Softmax(1))) == kinds(cnn(), loss=by_hand) == {"softmax before the loss"}
    assert kinds(cnn(nn.Sigmoid())) == {"activation before the loss"}
    assert kinds(cnn(nn.LogSoftmax(1))) == set()  # a second one changes nothing
    assert kinds(cnn(nn.Softmax(1)), loss=lambda p, y: F.nll_loss(p.log(), y)) == set()


@pytest.mark.parametrize("options", [{}, {"reduction": "sum"}, {"weight": np.full(10, 9.0)}])
def test_the_loss_is_compared_with_guessing(options):
    model, loss = cnn(), functools.partial(F.cross_entropy, **options)
    assert kinds(model, loss=loss) == set()
    model[3].bias.data[0] = 9
    assert "high loss" in kinds(model, loss=loss)
    assert "guessing among 10 classes gives 2.303" in str(health(model, *digits(), loss))


def test_a_gate_with_little_gradient_and_idle_units_is_no_fault():
    class Gated(nn.Module):
        def __init__(self):
            self.net, self.squeeze, self.excite = cnn(), nn.Conv2D(8, 4, 1), nn.Conv2D(4, 8, 1)
            self.squeeze.bias.data = [-9.0, -9.0, -9.0, 1.0]

        def forward(self, x):
            x = self.net[:2](x)
            gate = self.excite(F.relu(self.squeeze(x.mean((2, 3), keepdims=True))))
            return self.net[2:](x * (1 + 0.002 * gate))

    assert kinds(Gated(), vanishing=0) == set()


def test_a_missing_activation_and_an_unshuffled_batch():
    model = cnn()
    assert kinds(nn.Sequential(model[0], model[2], model[3])) == {"no activation"}
    assert kinds(cnn(nn.Linear(10, 10))) == set()
    assert health(model, digits()[0], [3] * 32).problems == [("one class", "loss")]


def test_a_signal_is_the_layers_output_and_its_gradient():
    model, x = mlp(), minidl.randn(16, 8)
    first = health(model, x, LABELS).signals[0]
    y = model[0](x)
    (grad,) = minidl.grad(F.cross_entropy(model[2](model[1](y)), LABELS), [y])
    expected = [y.mean(), y.std(), y.var(0).mean().sqrt(), minidl.norm(grad)]
    found = [first.mean, first.std, first.variation, first.grad_norm]
    assert first.name == "0: Linear" and found == pytest.approx([x.item() for x in expected], 1e-4)


def test_the_plot_draws_each_layer():
    pytest.importorskip("matplotlib")
    report = deep(nn.Sigmoid, 2)
    figure = report.plot()
    assert list(figure.axes[1].lines[0].get_ydata()) == [x.grad_norm for x in report.signals]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_without_matplotlib_the_plot_is_a_bar_chart(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    report = deep(nn.Sigmoid, 2)
    picture = ElementTree.fromstring(report.plot())
    assert "4: Linear" in [text.text for text in picture.findall("{*}text")]
    widths = [float(bar.get("d").split("h")[1].split("v")[0]) for bar in picture.findall("{*}path")]
    sizes = [size for x in report.signals for size in (x.std, x.grad_norm)]
    assert np.corrcoef(widths, np.log(sizes))[0, 1] > 0.999
    assert report.plot()._repr_html_().startswith('<img src="data:image/svg+xml')
