"""Activations, normalisations and losses give PyTorch's values and gradients, with every option."""

import numpy as np
import pytest

import minidl
from minidl.nn import functional as F
from tests.nn.functional.geometry import assert_all_close, incoming_gradient

pytestmark = pytest.mark.peers
torch = pytest.importorskip("torch")
T = torch.nn.functional
reductions = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
score_shapes = pytest.mark.parametrize("shape", [(5, 4), (1, 4), (2, 4, 3), (2, 4, 3, 2)])


def compare(ours, theirs, arrays, constants=(), **options):
    """`arrays` get gradients. `constants` follow them as arguments; array options are converted."""
    outcomes = []
    for function, tensor in [(ours, minidl.tensor), (theirs, torch.tensor)]:
        inputs = [tensor(array, requires_grad=True) for array in arrays]
        fixed = [None if array is None else tensor(array) for array in constants]
        named = {k: tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
        y = function(*inputs, *fixed, **named)
        y.backward(tensor(incoming_gradient(y.detach().numpy())))
        changed = [x for x in fixed if x is not None]
        outcomes.append([x.detach().numpy() for x in (y, *(x.grad for x in inputs), *changed)])
    assert_all_close(*outcomes, tolerance=1e-11 if arrays[0].dtype == "float64" else 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("relu", {}),
        ("leaky_relu", {}),
        ("leaky_relu", {"negative_slope": -1.5}),
        ("gelu", {}),
        ("gelu", {"approximate": "tanh"}),
        ("silu", {}),
        ("sigmoid", {}),
        ("tanh", {}),
    ],
)
def test_activations(backend, name, options, dtype):
    for x in [np.linspace(-6, 6, 49), [0, -0.0, 1e-20, np.nan], [-1e4, -100, 100, 1e4], 0.5]:
        compare(getattr(F, name), getattr(T, name), [np.array(x, dtype)], **options)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax(backend, rng, name, axis):
    x = rng.standard_normal((2, 3, 4))
    x[0, 0, 0], x[1, 1, 1] = -np.inf, 1000
    compare(lambda x: getattr(F, name)(x, axis), lambda x: getattr(T, name)(x, axis), [x])


@pytest.mark.parametrize("shape", [(3,), (1, 3), (0, 3), (2, 5, 3)])
def test_linear(backend, rng, shape):
    compare(F.linear, T.linear, [rng.standard_normal(s) for s in (shape, (4, 3), (4,))])


@pytest.mark.parametrize("shape", [(4, 3), (1, 3, 2), (2, 3, 4, 5), (2, 3, 2, 1, 3)])
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(("training", "tracked"), [(True, True), (True, False), (False, True)])
def test_batch_norm(backend, rng, shape, data_format, affine, training, tracked):
    def ours(x, *rest, **options):
        return F.batch_norm(x, *rest[-2:], *rest[:-2], **options, data_format=data_format)

    def theirs(x, *rest, **options):
        axis = 1 if data_format == "NCHW" else -1
        return T.batch_norm(x.movedim(axis, 1), *rest[-2:], *rest[:-2], **options).movedim(1, axis)

    x = rng.normal(5, 2, shape)
    x = x if data_format == "NCHW" else np.moveaxis(x, 1, -1)
    weights = rng.standard_normal((2, 3)) if affine else []
    running = rng.uniform(1, 2, (2, 3)) if tracked else [None, None]
    compare(ours, theirs, [x, *weights], running, training=training, momentum=0.3, eps=0.01)


@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4)])
@pytest.mark.parametrize("names", [(), ("weight",), ("bias",), ("weight", "bias")])
def test_layer_norm(rng, shape, names):
    def call(function):
        return lambda x, *rest: function(x, shape, **dict(zip(names, rest, strict=True)), eps=0.01)

    arrays = [rng.normal(5, 2, (2, 3, 4)), *rng.standard_normal((len(names), *shape))]
    compare(call(F.layer_norm), call(T.layer_norm), arrays)


@reductions
@score_shapes
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.2, 1.0])
def test_cross_entropy(rng, reduction, shape, weighted, smoothing):
    logits, labels = rng.normal(0, 3, shape), rng.integers(4, size=(shape[0], *shape[2:]))
    options = {"reduction": reduction, "weight": rng.uniform(0.5, 2, 4) if weighted else None}
    compare(F.nll_loss, T.nll_loss, [logits], [labels], **options)
    options["label_smoothing"] = smoothing
    compare(F.cross_entropy, T.cross_entropy, [logits], [labels], **options)
    compare(F.cross_entropy, T.cross_entropy, [logits, rng.random(shape)], **options)


@reductions
@pytest.mark.parametrize("name", ["mse_loss", "l1_loss"])
def test_distances(rng, reduction, name):
    arrays = rng.standard_normal((2, 4, 5)).round()  # some are equal
    compare(getattr(F, name), getattr(T, name), arrays, reduction=reduction)


@reductions
@pytest.mark.parametrize("names", [(), ("weight",), ("pos_weight",), ("weight", "pos_weight")])
def test_binary_cross_entropy(rng, reduction, names):
    logits = np.array([[0, -1000, 1000], [0.5, -2, 30], [1000, -1000, 0]])
    targets = np.array([[1, 1, 0], [0.3, 0, 1], [1, 0, 0.5]])
    options = {name: rng.uniform(0.5, 2, 3) for name in names}
    functions = F.binary_cross_entropy_with_logits, T.binary_cross_entropy_with_logits
    compare(*functions, [logits, targets], reduction=reduction, **options)
