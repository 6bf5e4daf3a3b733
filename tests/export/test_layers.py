"""ONNX Runtime gives our result for every layer and option."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import minidl
from minidl import models, nn
from minidl.nn import functional as F

pytestmark = pytest.mark.peers

IMAGES = (2, 4, 7, 6)

NATIVE = [
    (lambda: nn.Linear(6, 3), "Gemm"),
    (lambda: nn.Linear(6, 3, bias=False), "Gemm"),
    (lambda: nn.Conv2D(4, 6, 3, stride=2, padding="same", groups=2), "Conv"),
    (lambda: nn.Conv2D(6, 2, 2, padding=3, data_format="NHWC"), "Conv"),
    (lambda: nn.ConvTranspose2D(4, 2, 3, stride=2, padding=1, output_padding=1), "ConvTranspose"),
    (lambda: nn.ConvTranspose2D(4, 2, 2, stride=3, padding="same"), "ConvTranspose"),
    (lambda: nn.MaxPool2D(2, padding=1, ceil_mode=True), "MaxPool"),
    (lambda: nn.MaxPool2D(3, return_indices=True), "MaxPool"),
    (lambda: nn.AvgPool2D(3, 2, padding=1, ceil_mode=True), "AveragePool"),
    (lambda: nn.AvgPool2D(3, 2, padding=1, ceil_mode=True, exclusive=False), "AveragePool"),
    (lambda: nn.AvgPool2D(2, dilation=2, divisor_override=3), "AveragePool"),
    (lambda: nn.AdaptiveAvgPool2D((1, 3)), "AveragePool"),
    (lambda: nn.AdaptiveAvgPool2D((3, 8)), "Gather"),
    (lambda: nn.AdaptiveMaxPool2D((3, None)), "ReduceMax"),
    (lambda: nn.GlobalAvgPool2D(keepdims=True), "ReduceSum"),
    (lambda: nn.GlobalMaxPool2D(data_format="NHWC"), "ReduceMax"),
    (lambda: nn.UpSampling2D((2, 3)), "Resize"),
    (lambda: nn.UpSampling2D(2, "bilinear"), "Resize"),
    (lambda: nn.UpSampling2D(3, "bilinear", True, data_format="NHWC"), "Resize"),
    (lambda: nn.BatchNorm2D(4, eps=0.1), "BatchNormalization"),
    (lambda: nn.BatchNorm2D(6, affine=False, data_format="NHWC"), "BatchNormalization"),
    (lambda: nn.BatchNorm2D(4, track_running_stats=False), "BatchNormalization"),
    (lambda: nn.Sequential(nn.Flatten(), nn.BatchNorm1D(168)), "BatchNormalization"),
    (lambda: nn.LayerNorm((7, 6)), "Pow"),
    (lambda: nn.Sequential(nn.Flatten(0, 1), nn.Unflatten(0, (-1, 2))), "Reshape"),
    (nn.Dropout, "Identity"),
    (nn.Identity, "Identity"),
    (nn.ReLU, "Relu"),
    (lambda: nn.LeakyReLU(0.2), "LeakyRelu"),
    (nn.GELU, "Erf"),
    (lambda: nn.GELU("tanh"), "Sigmoid"),
    (nn.SiLU, "Sigmoid"),
    (nn.Sigmoid, "Sigmoid"),
    (nn.Tanh, "Tanh"),
    (lambda: nn.Softmax(1), "Softmax"),
    (lambda: nn.LogSoftmax(0), "LogSoftmax"),
]


def perturbed(model):
    """With biases, scales and statistics that are not their initial zeros and ones."""
    state = model.state_dict()
    for name, x in state.items():
        if x.ndim and (x.std() == 0 or x.size == 1):
            state[name] = x + minidl.rand(x.shape) / 4
    model.load_state_dict(state)
    return model


@pytest.mark.parametrize(("build", "node"), NATIVE)
def test_layer(check, build, node):
    assert node in check(perturbed(build()), IMAGES)


@pytest.mark.parametrize("name", models.MODELS)
def test_built_in_model(check, name):
    check(perturbed(models.build(name, (1, 28, 28), 10)), (1, 1, 28, 28), batches=(0, 4))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_autoencoder(check, dtype):
    encoder = nn.Conv2D(1, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2D(2)
    decoder = nn.UpSampling2D(2), nn.Conv2D(4, 1, 3, padding="same"), nn.Sigmoid()
    nodes = check(nn.Sequential(*encoder, *decoder).astype(dtype), (1, 1, 8, 8), dtype)
    assert nodes == ["Conv", "Relu", "MaxPool", "Resize", "Conv", "Sigmoid", "Identity"]


def per_axis(rank, low, high):
    return st.tuples(*[st.integers(low, high)] * rank)


@st.composite
def geometries(draw):
    """The shape of a batch with four channels, a kernel size, and a window op's options."""
    rank, last = draw(st.integers(1, 3)), draw(st.booleans())
    size = draw(per_axis(rank, 1, 9 - rank))
    options = {
        "stride": draw(per_axis(rank, 1, 3)),
        "dilation": draw(st.just(1) | per_axis(rank, 1, 3)),
        "padding": draw(st.sampled_from(["same", 0, 1]) | per_axis(2 * rank, 0, 3)),
        "data_format": "NHWC" if last else "NCHW",
    }
    return (1, *size, 4) if last else (1, 4, *size), draw(per_axis(rank, 1, 3)), options


def check_if_valid(check, function, shape, dtype="float32"):
    try:
        function(minidl.zeros(shape, dtype=dtype))
    except ValueError:
        assume(False)
    check(function, shape, dtype, batches=[4])


@given(geometries(), st.sampled_from([1, 2, 4]))
def test_conv(check, geometry, groups):
    shape, kernel, options = geometry
    weight, bias = minidl.randn(4, 4 // groups, *kernel) / 4, minidl.randn(4)
    check_if_valid(check, lambda x: F.conv(x, weight, bias, groups=groups, **options), shape)


@given(geometries(), st.sampled_from([1, 2]), st.data())
def test_conv_transpose(check, geometry, groups, data):
    shape, kernel, options = geometry
    weight, bias = minidl.randn(4, 3, *kernel) / 4, minidl.randn(3 * groups)
    if options["padding"] != "same":
        limits = np.maximum(options["stride"], options["dilation"]).tolist()
        options["output_padding"] = [data.draw(st.integers(0, limit - 1)) for limit in limits]
    options["groups"] = groups
    check_if_valid(check, lambda x: F.conv_transpose(x, weight, bias, **options), shape)


DTYPES = st.sampled_from(["float32", "float32", "float32", "uint8", "int16", "int64"])


@settings(max_examples=30)
@given(geometries(), st.booleans(), DTYPES)
def test_pooling(check, geometry, ceil_mode, dtype):
    shape, kernel, options = geometry
    options["ceil_mode"] = ceil_mode

    def pools(x):
        return (
            F.max_pool(x, kernel, **options),
            F.max_pool((x > 0).astype(dtype), kernel, return_indices=True, **options),  # ties
            F.avg_pool(x, kernel, **options),
            F.avg_pool(x, kernel, exclusive=False, **options),
            F.avg_pool(x, kernel, divisor_override=2, **options),
        )

    check_if_valid(check, pools, shape, dtype)


@settings(max_examples=30)
@given(geometries(), DTYPES)
def test_im2col_and_col2im(check, geometry, dtype):
    shape, kernel, options = geometry
    size = shape[1:-1] if options["data_format"] == "NHWC" else shape[2:]

    def there_and_back(x):
        cols = F.im2col(x, kernel, pad_value=3, **options)
        return cols, F.col2im(cols, size, kernel, **options)

    check_if_valid(check, there_and_back, shape, dtype)


@settings(max_examples=30)
@given(geometries(), DTYPES, st.data())
def test_resizing(check, geometry, dtype, data):
    shape, kernel, options = geometry
    layout = {"data_format": options["data_format"]}
    size = data.draw(per_axis(len(kernel), 1, 13))
    factors = data.draw(st.tuples(*[st.sampled_from([0.5, 1, 1.1, 1.5, 2, 2.7])] * len(kernel)))
    modes = [("nearest", False)]
    if dtype == "float32":
        modes += [("linear", False), ("linear", True)]

    def resized(x):
        return (
            [F.interpolate(x, size, None, *mode, **layout) for mode in modes],
            [F.interpolate(x, None, factors, *mode, **layout) for mode in modes],
            F.interpolate(x, scale_factor=3, **layout),
            F.adaptive_avg_pool(x, size, **layout),
            F.adaptive_max_pool(x, size, **layout),
            F.global_avg_pool(x, **layout),
            F.global_max_pool(x, **layout),
        )

    check_if_valid(check, resized, shape, dtype)


@pytest.mark.parametrize("old", [14, 26, 46])
def test_nearest_where_float32_rounds_to_another_cell(check, old):
    check(lambda x: [F.interpolate(x, new) for new in range(1, 60)], (1, 1, old), batches=[2])


# A runtime's optimiser may move a Pad into the next layer's own padding, which is not the same: a
# maximum ignores that, an average need not count it, and a pool allows only so much of it.
AFTER_PADDING = {
    "max": lambda x: F.max_pool(x, 2),
    "max with its own padding": lambda x: F.max_pool(x, 3, 1, padding=1),
    "max after a cast": lambda x: F.max_pool(x.astype("float32"), 2),
    "max with channels last": lambda x: F.max_pool(x, 2, data_format="NHWC"),
    "average": lambda x: F.avg_pool(x, 2),
    "average with its own padding": lambda x: F.avg_pool(x, 3, 1, padding=1),
    "average that counts padding": lambda x: F.avg_pool(x, 3, 1, padding=1, exclusive=False),
    "adaptive average": lambda x: F.adaptive_avg_pool(x, 1),
}


@pytest.mark.parametrize("name", AFTER_PADDING)
@pytest.mark.parametrize("width", [1, 3])
def test_zeros_before_a_pool_stay_zeros(check, name, width):
    axes = (1, 2) if "last" in name else (2, 3)
    widths = [(width, width) if axis in axes else (0, 0) for axis in range(4)]
    dtype = "int64" if "cast" in name else "float32"
    check(lambda x: AFTER_PADDING[name](minidl.pad(-abs(x), widths)), IMAGES, dtype, batches=[2])


def test_a_running_product_after_a_transpose(check):
    """The optimiser moves the transpose past a Pad, and then takes it to list every axis."""
    check(lambda x: minidl.cumprod(x.transpose(0, 2, 3, 1), 1).transpose(0, 3, 1, 2), IMAGES)
