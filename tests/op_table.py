"""One table of small computations that between them run every op and every backend kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import minidl
from minidl.core.ops.elementwise import Move
from minidl.nn import functional as F

TOLERANCE = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-11}


@dataclass(frozen=True)
class Case:
    """`function` takes one Tensor for each of `shapes`, and returns one Tensor."""

    name: str
    function: Callable
    shapes: tuple
    differentiable: bool = True
    positive: bool = False

    def __str__(self):
        return self.name

    def inputs(self, dtype="float32"):
        """The same host arrays each time. Their values are distinct and not zero: no kinks."""
        rng = np.random.default_rng(0)
        sizes = [int(np.prod(shape)) for shape in self.shapes]
        values = rng.permutation(np.linspace(0.2, 1.7, sum(sizes)))
        if not self.positive:
            values *= rng.choice([-1, 1], len(values))
        parts = np.split(values, np.cumsum(sizes)[:-1])
        return [part.reshape(s).astype(dtype) for part, s in zip(parts, self.shapes, strict=True)]


CASES = []


def add(name, function, *shapes, **flags):
    CASES.append(Case(name, function, shapes, **flags))


def add_images(name, function, shape, *other_shapes, differentiable=True, **options):
    """A case in each data format, for a function whose first input is `(N, C, *size)`."""
    last = (shape[0], *shape[2:], shape[1])
    for data_format, first in [("NCHW", shape), ("NHWC", last)]:
        call = functools.partial(function, **options, data_format=data_format)
        add(f"{name}-{data_format}", call, first, *other_shapes, differentiable=differentiable)


def run(case, backend, dtype):
    """The result and then, for a differentiable case, each input's gradient, as host arrays."""
    with minidl.use_backend(backend):
        inputs = [minidl.tensor(x, requires_grad=case.differentiable) for x in case.inputs(dtype)]
        result = case.function(*inputs)
        arrays = [result.numpy()]
        if case.differentiable:
            result.backward(np.random.default_rng(1).uniform(-1, 1, result.shape))
            arrays += [x.grad.numpy() for x in inputs]
        for tensor, original in zip(inputs, case.inputs(dtype), strict=True):
            np.testing.assert_array_equal(tensor.numpy(), original, "an input was changed")
    return arrays


@functools.cache
def expected(case, dtype):
    return run(case, "reference", dtype)


def assert_matches_reference(case, backend, dtype="float32"):
    """`backend`, a name or an instance, gives the reference's values, dtypes and gradients."""
    pairs = zip(run(case, backend, dtype), expected(case, dtype), strict=True)
    for index, (got, wanted) in enumerate(pairs):
        what = f"{case.name}: " + (f"gradient of input {index - 1}" if index else "result")
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), what
        if wanted.dtype.kind == "f":
            assert wanted.dtype == dtype, what
            # Rounding errors grow with the largest sum, and not with each cell's own value.
            limit = TOLERANCE[wanted.dtype.name] * max(1.0, float(np.abs(wanted).max(initial=0)))
            np.testing.assert_allclose(got, wanted, 0, limit, equal_nan=False, err_msg=what)
        else:
            np.testing.assert_array_equal(got, wanted, what)


# Arithmetic

add("add", lambda a, b: a + b, (2, 1), (3,))
add("subtract", lambda a, b: a - b, (2, 3), ())
add("multiply", lambda a, b: a * b, (2, 1, 3), (4, 1))
add("divide", lambda a, b: a / b, (2, 3), (2, 1))
add("floor_divide", lambda a, b: a // (b * 0.77), (2, 3), (3,))
add("remainder", lambda a, b: a % (b * 0.77), (2, 3), (3,))
add("power", lambda a, b: a**b, (2, 3), (3,), positive=True)
add("maximum", minidl.maximum, (2, 3), (3,))
add("minimum", minidl.minimum, (2, 1), (2, 3))
add("where", lambda a, b: minidl.where(a > b, a * b, b), (2, 3), (3,))
add("clip", lambda x: x.clip(-0.73, 0.91), (3, 4))
add("logic", lambda a, b: ~(a < b) & (a != b) | (a >= 1), (2, 3), (3,), differentiable=False)
add("matmul", lambda a, b: a @ b, (2, 3), (3, 4))
add("matmul-batched", lambda a, b: a @ b, (2, 1, 2, 3), (3, 3, 2))
add("matmul-vectors", lambda a, b, c: a @ b @ c, (2,), (2, 3), (3,))
add("matmul-transposed", lambda a, b: a.T @ b.T, (17, 3), (8, 17))
add("linear", F.linear, (3, 17), (8, 17), (8,))
add("linear-no-bias", F.linear, (2, 2, 3), (4, 3))

# One operand

add("negate", lambda x: -x, (2, 3))
add("abs", abs, (2, 3))
add("cube", lambda x: x**3, (2, 3))
add("inverse_root", lambda x: x**-0.5, (2, 3), positive=True)
add("exp", lambda x: x.exp(), (2, 3))
add("log", lambda x: x.log(), (2, 3), positive=True)
add("sqrt", lambda x: x.sqrt(), (2, 3), positive=True)
add("sin", lambda x: x.sin(), (2, 3))
add("cos", lambda x: x.cos(), (2, 3))
add("tanh", F.tanh, (2, 3))
add("sigmoid", F.sigmoid, (2, 3))
add("silu", F.silu, (2, 3))
add("gelu", F.gelu, (2, 3))
add("gelu-tanh", lambda x: F.gelu(x, "tanh"), (2, 3))
add("relu", F.relu, (2, 3, 4, 3))
add("relu-strided", lambda x: F.relu(x.T[::2]), (3, 5))
add("leaky_relu", lambda x: F.leaky_relu(x, 0.2), (2, 3))
add("prelu", F.prelu, (2, 3, 2), (3,))
add("elu", lambda x: F.elu(x, 0.7), (2, 3))
add("relu6", lambda x: F.relu6(x * 5), (3, 4))
add("softplus", lambda x: F.softplus(x, 2, 2.5), (3, 4))
add("hardsigmoid", lambda x: F.hardsigmoid(x * 2.9), (3, 4))
add("hardswish", lambda x: F.hardswish(x * 2.9), (3, 4))
add("log1p", minidl.log1p, (2, 3), positive=True)
add(
    "staircases",
    lambda x: x * minidl.floor(x * 1.1) + minidl.ceil(x * 1.1) * minidl.sign(x),
    (3, 3),
)
add("cast", lambda x: x.astype("float64").astype(x.dtype).copy(), (2, 3))
add("move", lambda x: x.apply(Move("cpu")).to(x.device), (2, 3))


def mended_dropout(x):
    """Dropout with its holes filled in again, as each backend may draw a mask of its own."""
    y = F.dropout(x, 0.25)
    return y.where(y != 0, x / 0.75)


add("dropout", mended_dropout, (4, 5))

# Movement

add("reshape", lambda x: x.T.reshape(2, -1), (3, 4))
add("flatten", lambda x: x.transpose(0, 3, 1, 2).flatten(1), (2, 2, 3, 4))
add("transpose", lambda x: x.transpose(1, 2, 0), (2, 3, 4))
add("broadcast_to", lambda x: x.broadcast_to(2, 3, 4), (3, 1))
add("slice", lambda x: x[1, None, ::-2, ...], (2, 5, 2))
add("take", lambda x: x[:, [0, 0, 2]], (2, 3))
add("take-pairs", lambda x: x[[0, 1, 1], [2, -1, 0]], (2, 3))
add("mask", lambda x: x[x > 0], (3, 4))
add("concatenate", lambda a, b: minidl.concatenate([a, b, a], 1), (2, 1), (2, 3))
add("stack", lambda a, b: minidl.stack([a, b], -1), (2, 3), (2, 3))
add("pad", lambda x: minidl.pad(x, [(1, 0), (2, 1)], constant_values=3), (2, 3))
add("pad-reflect", lambda x: minidl.pad(x, (1, 2), "reflect"), (3, 4))
add("take_along_axis", lambda x: minidl.take_along_axis(x, [[2, 0, 2, -1]], 1), (2, 3))
add("sort", lambda x: minidl.sort(x, 0), (4, 3))
add("embedding", lambda weight: F.embedding([[3, 0], [3, 1]], weight), (4, 3))

# Reductions and losses

add("sum", lambda x: x.sum(), (2, 3))
add("sum-axes", lambda x: x.sum((0, 2), keepdims=True), (2, 3, 4))
add("mean", lambda x: x.mean(-1), (2, 3))
add("var", lambda x: x.var(0, ddof=1), (3, 2))
add("max", lambda x: x.max((0, 2)), (2, 3, 4))
add("min", lambda x: x.min(1, keepdims=True), (2, 3))
add("argmax", lambda x: x.argmax(1), (2, 3), differentiable=False)
add("argmin", lambda x: x.argmin(), (2, 3), differentiable=False)
add("cumsum", lambda x: minidl.cumsum(x, 1), (2, 4, 2))
add("cumprod", lambda x: minidl.cumprod(x, 0), (5, 2))
add("logsumexp", lambda x: minidl.logsumexp(x, 1), (2, 3))
add("norm", lambda x: minidl.norm(x, 3, 0), (2, 3))
add("einsum", lambda a, b: minidl.einsum("nii,nj->jn", a, b), (2, 3, 3), (2, 4))
add("attention", F.scaled_dot_product_attention, (2, 3, 2), (2, 4, 2), (2, 4, 1))
add("softmax", F.softmax, (3, 10))
add("log_softmax", lambda x: F.log_softmax(x, 1), (2, 3, 4))
add("cross_entropy", lambda x: F.cross_entropy(x, [9, 0, 4]), (3, 10))
add(
    "cross_entropy-options",
    lambda x: F.cross_entropy(x, [[2, 0], [1, 1]], [1, 2, 0.5], label_smoothing=0.1),
    (2, 3, 2),
)
add("cross_entropy-soft", F.cross_entropy, (2, 3), (2, 3), positive=True)
add("nll_loss", lambda x: F.nll_loss(x, [2, 0], [1, 2, 0.5]), (2, 3))
add("mse_loss", F.mse_loss, (2, 3), (2, 3))
add("l1_loss", F.l1_loss, (2, 3), (2, 3))
add("huber_loss", F.huber_loss, (2, 3), (2, 3))
add("kl_div", F.kl_div, (2, 3), (2, 3), positive=True)
add("cross_entropy-ignored", lambda x: F.cross_entropy(x, [2, -100, 0]), (3, 4))
add(
    "bce-probabilities",
    lambda p, t: F.binary_cross_entropy(p / 2, t / 2),
    (4,),
    (4,),
    positive=True,
)
add("bce", lambda x, t: F.binary_cross_entropy_with_logits(x, abs(t) / 2), (2, 3), (2, 3))

# Normalisation


def batch_norm(x, weight, bias, training, data_format):
    steps = minidl.arange(len(weight), dtype=x.dtype, device=x.device) / len(weight)
    mean, variance = steps - 0.5, steps + 0.5
    return F.batch_norm(x, mean, variance, weight, bias, training, data_format=data_format)


for shape in [(5, 3), (3, 1, 4), (2, 8, 3, 2), (2, 17, 2, 3), (2, 33, 2, 2), (2, 3, 2, 1, 3)]:
    name, channels = f"batch_norm{len(shape) - 2}d-c{shape[1]}", shape[1:2]
    add_images(name, batch_norm, shape, channels, channels, training=True)
    add_images(f"{name}-eval", batch_norm, shape, channels, channels, training=False)


def group_norm(x, weight, bias, groups, data_format):
    return F.group_norm(x, groups, weight, bias, data_format=data_format)


for shape, groups in [((3, 6), 2), ((2, 4, 19), 4), ((2, 18, 2, 3), 3), ((1, 2, 2, 3, 3), 1)]:
    channels = shape[1:2]
    add_images(f"group_norm{len(shape) - 2}d", group_norm, shape, channels, channels, groups=groups)
add("layer_norm", lambda x, w, b: F.layer_norm(x, (2, 3), w, b), (2, 2, 3), (2, 3), (2, 3))

# im2col and col2im

for shape, options, cols in [
    ((2, 3, 7), {"kernel_size": 3, "stride": 2, "padding": [(2, 1)]}, (2, 9, 4)),
    ((2, 1, 4, 5), {"kernel_size": (3, 2), "padding": "same", "dilation": (1, 3)}, (2, 6, 20)),
    ((1, 8, 5, 4), {"kernel_size": 2, "stride": (3, 1), "padding": [0, 1, 1, 0]}, (1, 32, 8)),
    ((1, 17, 3, 4), {"kernel_size": 3}, (1, 153, 2)),
    ((1, 2, 3, 4, 2), {"kernel_size": (2, 3, 1), "padding": (0, 1, 0)}, (1, 12, 16)),
]:
    name = f"{len(shape) - 2}d-c{shape[1]}"
    add_images(f"im2col{name}", F.im2col, shape, pad_value=-2, **options)
    add_images(f"col2im{name}", F.col2im, cols, output_size=shape[2:], **options)

# Convolution. The tuned kernels branch on the channels, the kernel, the stride and the groups.

for name, shape, weight, options in [
    ("1d", (2, 3, 9), (4, 3, 3), {"stride": 2, "padding": [(2, 1)], "dilation": 2}),
    ("1d-c17", (2, 17, 5), (8, 17, 2), {"padding": "same"}),
    ("2d-c1", (3, 1, 6, 7), (8, 1, 3, 3), {}),
    ("2d-c1-k5", (2, 1, 6, 5), (33, 1, 5, 5), {"padding": 2}),
    ("2d-c3", (2, 3, 5, 6), (17, 3, 3, 2), {"padding": "same", "dilation": (1, 3)}),
    ("2d-c8", (2, 8, 6, 5), (16, 8, 3, 3), {"padding": 1}),
    ("2d-c17-strided", (2, 17, 6, 7), (3, 17, 3, 2), {"stride": (2, 3), "padding": [1, 0, 0, 2]}),
    ("2d-c32", (2, 32, 5, 6), (32, 32, 3, 3), {}),
    ("2d-c33", (1, 33, 4, 5), (1, 33, 3, 3), {"padding": 1}),
    ("2d-pointwise", (2, 8, 3, 4), (17, 8, 1, 1), {}),
    ("2d-pointwise-strided", (2, 3, 4, 5), (8, 3, 1, 1), {"stride": 2, "padding": 1}),
    ("2d-groups", (2, 6, 4, 5), (4, 3, 2, 3), {"groups": 2, "padding": (0, 1)}),
    ("2d-depthwise", (2, 8, 5, 4), (8, 1, 3, 3), {"groups": 8, "padding": "same", "stride": 2}),
    ("2d-depthwise-doubled", (2, 3, 4, 4), (6, 1, 2, 2), {"groups": 3}),
    ("3d", (2, 3, 3, 4, 5), (2, 3, 2, 3, 2), {"stride": (1, 2, 2), "padding": (0, 1, 1)}),
    ("3d-c8-groups", (1, 8, 3, 2, 3), (4, 4, 2, 1, 2), {"groups": 2, "dilation": (2, 1, 1)}),
]:
    add_images(f"conv{name}", F.conv, shape, weight, weight[:1], **options)
add_images("conv2d-no-bias", F.conv2d, (2, 3, 4, 5), (2, 3, 2, 2))

for name, shape, weight, options in [
    ("1d", (2, 3, 4), (3, 2, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    ("2d-c1", (2, 1, 3, 2), (1, 8, 2, 3), {"stride": (3, 2), "padding": "same"}),
    ("2d-c8", (2, 8, 3, 3), (8, 1, 4, 4), {"stride": 2, "padding": 1}),
    ("2d-c17", (1, 17, 2, 3), (17, 33, 3, 3), {"padding": [1, 0, 0, 2]}),
    ("2d-groups", (2, 4, 3, 2), (4, 3, 2, 2), {"groups": 2, "dilation": 2, "output_padding": 1}),
    ("3d", (1, 3, 2, 3, 2), (3, 2, 2, 1, 3), {"stride": (2, 1, 2), "padding": (0, 0, 1)}),
]:
    bias = (weight[1] * options.get("groups", 1),)
    add_images(f"conv_transpose{name}", F.conv_transpose, shape, weight, bias, **options)

# Pooling


def max_pool_indices(x, **options):
    return F.max_pool(x, return_indices=True, **options)[1]


for name, shape, options in [
    ("1d", (2, 3, 8), {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    ("2d-c1", (2, 1, 5, 7), {"kernel_size": 2}),
    ("2d-c3", (2, 3, 5, 6), {"kernel_size": (3, 2), "stride": (2, 1), "padding": "same"}),
    ("2d-c8", (2, 8, 4, 6), {"kernel_size": 2}),
    ("2d-c17", (1, 17, 5, 4), {"kernel_size": 3, "stride": 2, "padding": [2, 0, 1, 1]}),
    ("2d-c33", (1, 33, 5, 3), {"kernel_size": 2, "stride": (3, 2), "ceil_mode": True}),
    ("2d-dilated", (2, 3, 6, 5), {"kernel_size": 2, "stride": 1, "dilation": (3, 2)}),
    ("3d", (1, 3, 3, 4, 5), {"kernel_size": (2, 3, 2), "stride": (1, 2, 2), "padding": (0, 1, 1)}),
]:
    add_images(f"max_pool{name}", F.max_pool, shape, **options)
    add_images(f"max_pool{name}-indices", max_pool_indices, shape, differentiable=False, **options)
    add_images(f"avg_pool{name}", F.avg_pool, shape, **options)
    if "padding" in options:
        add_images(f"avg_pool{name}-inclusive", F.avg_pool, shape, exclusive=False, **options)
add_images("avg_pool2d-divisor", F.avg_pool2d, (2, 3, 4, 5), kernel_size=2, divisor_override=3)

for shape, size in [((2, 3, 5), 3), ((2, 8, 5, 3), (2, 4)), ((1, 2, 3, 4, 5), (2, None, 3))]:
    name = f"{len(shape) - 2}d"
    add_images(f"adaptive_max_pool{name}", F.adaptive_max_pool, shape, output_size=size)
    add_images(f"adaptive_avg_pool{name}", F.adaptive_avg_pool, shape, output_size=size)
    add_images(f"global_max_pool{name}", F.global_max_pool, shape, keepdims=name == "3d")
    add_images(f"global_avg_pool{name}", F.global_avg_pool, shape, keepdims=name == "1d")

# Interpolation

for name, shape, options in [
    ("1d-whole", (2, 3, 4), {"scale_factor": 3}),
    ("2d-whole", (2, 8, 2, 3), {"scale_factor": (3, 2)}),
    ("3d-whole", (1, 1, 2, 3, 2), {"scale_factor": (2, 1, 2)}),
    ("2d-nearest", (2, 3, 3, 5), {"size": (5, 3)}),
    ("2d-nearest-factor", (1, 17, 3, 4), {"scale_factor": (1.5, 0.75)}),
    ("1d-linear", (2, 3, 5), {"scale_factor": 1.7, "mode": "linear"}),
    ("2d-linear", (1, 8, 3, 4), {"scale_factor": 2, "mode": "bilinear"}),
    ("2d-corners", (2, 3, 3, 5), {"size": (4, 3), "mode": "bilinear", "align_corners": True}),
    ("2d-cubic", (1, 2, 3, 4), {"size": (5, 3), "mode": "bicubic"}),
    ("3d-linear", (1, 2, 2, 3, 4), {"size": (3, 4, 2), "mode": "trilinear"}),
]:
    add_images(f"interpolate{name}", F.interpolate, shape, **options)

# The kernels that work in place, and are not ops


def in_place(step, *tensors):
    copies = [tensor.copy() for tensor in tensors]
    step(copies[0].backend, *[copy.data for copy in copies])
    return minidl.stack(copies)


def sgd_step(backend, param, grad, velocity):
    backend.optimizer_steps("sgd_step", [[param, grad, velocity]], 0.1, 0.9, 0.8)


def adam_step(backend, param, grad, mean, square):
    square *= square
    state = [param, grad, mean, square]
    backend.optimizer_steps("adam_step", [state], (0.9, 0.99), 0.1, 1e-3, 0.95)


def assign(backend, x, values):
    backend.assign(x, (slice(1, None),), x[:-1])
    backend.assign(x, (backend.asarray(np.array([2, 0])),), values[:2])


def move_towards(backend, average, value):
    backend.move_towards(average, value, 0.1)


for step, count in [(assign, 2), (move_towards, 2), (sgd_step, 3), (adam_step, 4)]:
    add(step.__name__, functools.partial(in_place, step), *[(3, 17)] * count, differentiable=False)
