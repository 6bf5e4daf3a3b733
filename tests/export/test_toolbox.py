"""The layers beyond classifiers in ONNX Runtime, and files for images of any size."""

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.export import ExportError
from minidl.nn import functional as F

pytestmark = pytest.mark.peers


def evaluate(text):
    return lambda x: eval(text, {"m": minidl, "F": F, "x": x})


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"F.{name}(x * 4)"
            for name in ["relu6", "elu", "softplus", "hardswish", "hardsigmoid", "silu"]
        ),
        *(f"m.{name}(x * 3)" for name in ["sign", "floor", "ceil", "round", "isnan", "isfinite"]),
        *(f"m.{name}(x, {axis})" for name in ("cumsum", "sort", "argsort") for axis in (0, 2)),
        *(f"m.{name}(x, 3)" for name in ("cumprod", "prod", "logsumexp", "flip")),
        "m.log1p(abs(x) * 1e-9) * 1e9 + m.log1p(abs(x))",
        "m.topk(m.round(x), 2, 1)",
        "m.norm(x, 2, 1) + m.norm(x, float('inf'), 1) + m.norm(x, 3, 1)",
        "m.roll(m.repeat(x, 2, 1), (1, -2), (0, 3))",
        "m.split(m.expand_dims(x, 1), 2, 2)",
        "m.einsum('nchw,ndhw->ncd', x, x)",
        "m.take_along_axis(x, x.argmax(1, True)[..., :1], 1)",
        "m.ones_like(x) + m.linspace(0, 1, 6) @ m.eye(6)",
        "F.softplus(x, 2, 1)",
        "F.prelu(x, m.arange(4))",
        "F.group_norm(x, 2, m.arange(4), m.arange(4))",
        "F.group_norm(x.flatten(1), 3)",
        "F.instance_norm(x)",
        "F.embedding(x.argmax(1), m.arange(12).reshape(4, 3), 1)",
        "F.embedding(m.tensor([2, 0]), x[0, 0])",
        "F.one_hot(x.argmax(1), 4)",
        "F.cosine_similarity(x, F.normalize(x, 1, 2))",
        "F.scaled_dot_product_attention(x, x, x, is_causal=True)",
        "F.scaled_dot_product_attention(x, x, x, x > 0.5)",
        "F.pixel_unshuffle(F.pixel_shuffle(x, 2), 3)",
        "F.max_unpool(*F.max_pool(x, 2, return_indices=True), 2)",
        "F.max_unpool(*F.max_pool(x, 3, 1, return_indices=True), 3, 1)",
        "F.interpolate(x, (9, 4), mode='bicubic')",
        "F.interpolate(x, (9, 4), mode='bicubic', align_corners=True)",
        "F.interpolate(x, scale_factor=1.3, mode='bicubic')",
        "F.binary_cross_entropy(F.sigmoid(x), F.sigmoid(-x), reduction='none')",
        "F.huber_loss(x, -x) + F.smooth_l1_loss(x, -x)",
        "F.kl_div(x, abs(x), reduction='batchmean')",
    ],
)
def test_function(check, text):
    check(evaluate(text), (2, 4, 6, 6))


def test_layers(check):
    attention = nn.MultiheadAttention(4, 2, batch_first=True)
    check(lambda x: attention(x, x, x), (2, 5, 4))
    layers = nn.Conv2D(4, 4, 3, padding=1, padding_mode="circular"), nn.Dropout2D(), nn.PReLU(4)
    check(nn.Sequential(*layers, nn.InstanceNorm2D(4, track_running_stats=True)), (2, 4, 5, 5))


def test_an_embedding_of_the_input(export, session, path):
    layer, labels = nn.Embedding(10, 3), np.array([[9, 0], [4, 4], [1, 7]])
    export(layer, np.zeros((1, 2), np.int64))
    np.testing.assert_array_equal(
        session(path).run(None, {"input": labels})[0], layer(labels).numpy()
    )


class UNet(nn.Module):
    def __init__(self, enlarge):
        self.enlarge = enlarge
        self.down = nn.Sequential(
            nn.MaxPool2D(2), nn.Conv2D(4, 4, 3, padding=1), nn.GroupNorm(2, 4)
        )

    def forward(self, x):
        return minidl.concatenate([x, self.enlarge(self.down(x), x.shape[2:])], 1)


def attend(x):
    pixels = x.flatten(2).swapaxes(1, 2)
    return F.scaled_dot_product_attention(pixels, pixels, pixels).swapaxes(1, 2).reshape(x.shape)


ANY_SIZE = [(2, 4, 8, 8), (1, 4, 13, 30), (3, 4, 46, 7)]
FREE = {
    "strides": lambda: nn.Sequential(
        *[nn.Conv2D(4, 3, 3, 2, 1), nn.MaxPool2D(3, 2, 1), nn.ConvTranspose2D(3, 4, 4, 2, 1)],
        *[
            nn.AvgPool2D(3, 2, 1),
            nn.UpSampling2D(),
            nn.PixelShuffle(2),
            nn.UpSampling2D(2, "bicubic"),
        ],
    ),
    "classifier": lambda: nn.Sequential(nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(4, 2)),
    "means": lambda: evaluate(
        "x - x.mean() + F.global_avg_pool(x, keepdims=True) + m.ones_like(x)"
    ),
    "reflect": lambda: nn.Conv2D(4, 2, 3, padding=1, padding_mode="reflect"),
    "nearest": lambda: UNet(F.interpolate),
    "bilinear": lambda: UNet(lambda x, size: F.interpolate(x, size, mode="bilinear")),
    "fixed result": lambda: evaluate("F.interpolate(x, (5, 16))"),
    "attention": lambda: lambda x: attend(F.max_pool(x, 4)),
}


@pytest.fixture
def check_sizes(export, session, path, rng):
    def check(model, shapes, **options):
        export(model, minidl.randn(shapes[0]), free_size=True, **options)
        runner = session(path)
        for shape in shapes:
            x = rng.standard_normal(shape, "float32")
            expected = model(minidl.tensor(x)).numpy()
            found = runner.run(None, {"input": x})[0]
            np.testing.assert_allclose(found, expected, 1e-4, 1e-5, strict=True)
        return runner.get_inputs()[0].shape

    return check


@pytest.mark.parametrize("name", FREE)
def test_free_size(check_sizes, name):
    assert check_sizes(FREE[name](), ANY_SIZE) == ["batch", 4, "height", "width"]


def test_free_size_of_a_model_that_takes_only_even_sizes(check_sizes):
    check_sizes(UNet(lambda x, _: F.interpolate(x, scale_factor=2)), [(1, 4, 8, 8), (3, 4, 2, 50)])


def test_free_size_with_channels_last(check_sizes):
    model, shapes = nn.Conv2D(3, 2, 3, data_format="NHWC"), [(1, 8, 8, 3), (2, 5, 11, 3)]
    assert check_sizes(model, shapes, data_format="NHWC") == ["batch", "height", "width", 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("F.linear(x.flatten(1), m.ones(2, 256))", "images of other sizes"),
        ("F.conv(x, m.ones(1, 4, 3, 3), stride=2, padding='same')", "Conv.*image size"),
        ("F.adaptive_avg_pool(x, 2)", "AdaptiveAvgPool.*image size"),
        ("F.max_pool(x, 2, ceil_mode=True)", "MaxPool.*image size"),
        ("F.interpolate(x, scale_factor=1.5)", "whole number"),
        ("x[:, :, : x.shape[2] // 2]", "follows the input's size"),
        ("x + m.arange(x.shape[3])", "different row"),
    ],
)
def test_what_holds_only_for_one_size_is_refused(export, path, text, message):
    with pytest.raises(ExportError, match=message):
        export(evaluate(text), minidl.ones(1, 4, 8, 8), free_size=True)
    assert not path.exists()
