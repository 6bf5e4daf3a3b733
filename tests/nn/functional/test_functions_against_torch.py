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
        ("relu6", {}),
        ("elu", {}),
        ("elu", {"alpha": 0.3}),
        ("softplus", {}),
        ("softplus", {"beta": -2.0, "threshold": 3.0}),
        ("hardswish", {}),
    ],
)
def test_activations(backend, name, options, dtype):
    large = np.linspace(-12, 12, 5001).reshape(3, -1).T  # which the tuned kernels take
    specials = [0, -0.0, 1e-20] + [np.nan] * (name not in ("relu6", "elu", "hardswish"))
    for x in [np.linspace(-6, 6, 49), specials, [-1e4, -100, 100, 1e4], 0.5, large]:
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


def test_hardsigmoid(backend):
    """PyTorch's slope is 1/6 in float32, whatever the dtype."""
    compare(F.hardsigmoid, T.hardsigmoid, [np.linspace(-6, 6, 4801, dtype="f4")])


@pytest.mark.parametrize(("shape", "slopes"), [((2, 3, 4, 2), 3), ((4, 3), 3), ((5,), 1), ((), 1)])
def test_prelu(rng, shape, slopes):
    compare(F.prelu, T.prelu, [rng.standard_normal(shape).round(), rng.standard_normal(slopes)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(5, 18), (3, 6, 7), (2, 6, 50, 47), (1, 36, 2, 3, 2)])
@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_group_norm(backend, rng, dtype, shape, groups, data_format):
    axis = 1 if data_format == "NCHW" else -1
    x = np.moveaxis(rng.normal(1, 2, shape), 1, axis).astype(dtype, order="C")
    compare(
        lambda x, *rest: F.group_norm(x, groups, *rest, 0.01, data_format=data_format),
        lambda x, *rest: T.group_norm(x.movedim(axis, 1), groups, *rest, 0.01).movedim(1, axis),
        [x, *rng.standard_normal((2, shape[1])).astype(dtype)],
    )


@pytest.mark.parametrize("shape", [(2, 3, 5), (3, 3, 4, 2)])
@pytest.mark.parametrize(("from_input", "tracked"), [(True, True), (True, False), (False, True)])
def test_instance_norm(rng, shape, from_input, tracked):
    def call(function):
        return lambda x, *rest: function(x, *rest[2:], *rest[:2], from_input, 0.3, 0.01)

    arrays = [rng.normal(5, 2, shape), *rng.standard_normal((2, 3))]
    running = rng.uniform(1, 2, (2, 3)) if tracked else [None, None]
    compare(call(F.instance_norm), call(T.instance_norm), arrays, running)


@pytest.mark.parametrize("p", [1, 2, 3.5, np.inf])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_normalize_and_cosine_similarity(rng, p, axis):
    a, b = rng.standard_normal((2, 3, 4)), rng.standard_normal((3, 1))
    compare(lambda x: F.normalize(x, p, axis), lambda x: T.normalize(x, p, axis), [a])
    compare(
        lambda *x: F.cosine_similarity(*x, axis), lambda *x: T.cosine_similarity(*x, axis), [a, b]
    )
    compare(F.normalize, T.normalize, [np.zeros((2, 3))])


@pytest.mark.parametrize("padding_idx", [None, 0, -1])
@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 3, 4)])
def test_embedding_and_one_hot(rng, padding_idx, shape):
    indices = rng.integers(4, size=shape)
    compare(
        lambda weight, x: F.embedding(x, weight, padding_idx),
        lambda weight, x: T.embedding(x, weight, padding_idx),
        [rng.standard_normal((4, 3))],
        [indices],
    )
    for classes in [6, -1] if indices.size else [6]:
        expected = T.one_hot(torch.tensor(indices), classes).numpy()
        np.testing.assert_array_equal(F.one_hot(indices, classes).numpy(), expected, strict=True)


@pytest.mark.parametrize("mask", [None, "causal", "bool", "float"])
@pytest.mark.parametrize("scale", [None, 0.7])
def test_attention(rng, mask, scale):
    arrays = [rng.standard_normal(shape) for shape in [(2, 3, 4, 5), (2, 3, 6, 5), (2, 3, 6, 2)]]
    allowed = rng.random((3, 4, 6)) < 0.6
    allowed[0, 1] = False  # a query that may look nowhere
    masks = {"bool": allowed, "float": np.where(allowed, rng.random(6), -np.inf)}
    functions = F.scaled_dot_product_attention, T.scaled_dot_product_attention
    compare(*functions, arrays, attn_mask=masks.get(mask), is_causal=mask == "causal", scale=scale)


@pytest.mark.parametrize("name", ["pixel_shuffle", "pixel_unshuffle"])
@pytest.mark.parametrize("factor", [1, 2, 3])
def test_pixel_shuffle(rng, name, factor):
    ours, theirs, x = getattr(F, name), getattr(T, name), rng.standard_normal((2, 36, 6, 12))
    compare(lambda x: ours(x, factor), lambda x: theirs(x, factor), [x])
    compare(
        lambda x: ours(x.transpose(0, 2, 3, 1), factor, data_format="NHWC"),
        lambda x: theirs(x, factor).permute(0, 2, 3, 1),
        [x],
    )


@pytest.mark.parametrize("shape", [(2, 3, 9), (2, 3, 8, 7), (1, 2, 5, 4, 7)])
@pytest.mark.parametrize("options", [(2, 2, 0), (2, 3, 1), (3, 3, 1)])
@pytest.mark.parametrize("is_sized", [False, True])
def test_max_unpool(rng, shape, options, is_sized):
    rank = len(shape) - 2
    unpool, pool = (getattr(T, f"max_{name}{rank}d") for name in ("unpool", "pool"))
    if not is_sized:  # a size that pooling does not cut
        kernel, stride, padding = options
        shape = *shape[:2], *[(n - 1) * stride + kernel - 2 * padding for n in shape[2:]]
    y, indices = pool(torch.tensor(rng.standard_normal(shape)), *options, return_indices=True)
    size = shape if is_sized else None
    compare(
        lambda *x: F.max_unpool(*x, *options, size),
        lambda *x: unpool(*x, *options, size),
        [y.numpy()],
        [indices.numpy()],
    )


def test_max_unpool_of_overlapping_windows_has_the_true_gradient(rng):
    """PyTorch gives the whole gradient to each window that names a place."""
    x = minidl.tensor(rng.standard_normal((1, 2, 7, 7)), requires_grad=True)

    def ours(x):
        return F.max_unpool(*F.max_pool(x, 3, 1, return_indices=True), 3, 1)

    theirs = T.max_unpool2d(*T.max_pool2d(torch.tensor(x.numpy()), 3, 1, return_indices=True), 3, 1)
    np.testing.assert_allclose(ours(x).numpy(), theirs, 1e-14)
    assert minidl.gradcheck(ours, [x])


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"size": (70, 9)}, {"size": (1, 41)}, {"scale_factor": 2}, {"scale_factor": (1.7, 0.6)}],
)
def test_interpolation_of_large_images(backend, rng, mode, align_corners, options):
    x = rng.standard_normal((2, 3, 37, 41))
    compare(F.interpolate, T.interpolate, [x], mode=mode, align_corners=align_corners, **options)


@reductions
@score_shapes
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("ignored", [-100, 2, 255])
def test_ignore_index(rng, reduction, shape, weighted, ignored):
    logits, labels = rng.normal(0, 3, shape), rng.integers(4, size=(shape[0], *shape[2:]))
    labels.flat[::3] = ignored  # in a batch of one, that is all of them
    options = {"reduction": reduction, "weight": rng.uniform(0.5, 2, 4) if weighted else None}
    options["ignore_index"] = ignored
    compare(F.nll_loss, T.nll_loss, [logits], [labels], **options)
    compare(F.cross_entropy, T.cross_entropy, [logits], [labels], **options)
    if (labels != ignored).any():
        compare(
            F.cross_entropy, T.cross_entropy, [logits], [labels], label_smoothing=0.2, **options
        )


def test_cross_entropy_of_many_pixels(backend, rng):
    logits, labels = rng.normal(0, 3, (2, 5, 50, 47)), rng.integers(5, size=(2, 50, 47))
    compare(F.cross_entropy, T.cross_entropy, [logits], [labels], reduction="none")


@reductions
@pytest.mark.parametrize("width", [0.5, 1.0, 2.0])
def test_robust_distances(rng, reduction, width):
    arrays = (4 * rng.standard_normal((2, 6, 5))).round() / 4  # some errors lie at the bend
    compare(F.huber_loss, T.huber_loss, arrays, reduction=reduction, delta=width)
    compare(F.smooth_l1_loss, T.smooth_l1_loss, arrays, reduction=reduction, beta=width - 0.5)


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("reduction", ["mean", "batchmean", "sum", "none"])
@pytest.mark.parametrize("log_target", [False, True])
def test_kl_div(rng, reduction, log_target):
    logs, target = -rng.random((3, 4)), rng.random((3, 4))
    options = {"reduction": reduction, "log_target": log_target}
    compare(F.kl_div, T.kl_div, [logs, target], **options)
    compare(F.kl_div, T.kl_div, [logs], [target.round()], **options)


@reductions
def test_binary_cross_entropy_of_probabilities(rng, reduction):
    functions, options = (F.binary_cross_entropy, T.binary_cross_entropy), {"reduction": reduction}
    compare(*functions, rng.random((2, 4, 3)), weight=rng.uniform(0.5, 2, 3), **options)
    ends = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], "f4")
    compare(*functions, ends[:1], ends[1:], **options)
