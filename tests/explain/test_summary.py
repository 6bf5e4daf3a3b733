import numpy as np
import pytest

import minidl
import minidl.nn.functional as F
from minidl import nn
from minidl.explain import summary


class Lambda(nn.Module):
    def __init__(self, function, *parts):
        self.function, self.parts = function, parts

    def forward(self, *inputs):
        return self.function(*inputs, *self.parts)


def small_cnn(data_format="NCHW"):
    return nn.Sequential(
        nn.Conv2D(1, 4, 3, data_format=data_format),
        nn.ReLU(),
        nn.AvgPool2D(2, data_format=data_format),
        nn.Conv2D(4, 6, 3, groups=2, data_format=data_format),
        nn.Flatten(),
        nn.Linear(24, 10),
    )


def test_every_column_of_a_small_cnn(backend):
    report = summary(small_cnn(), (2, 1, 10, 10))
    columns = [
        (r.kind, r.output_shape, r.parameters, r.multiply_adds, r.receptive_field, r.im2col_shape)
        for r in report.rows
    ]
    assert columns == [
        ("Sequential", (2, 10), 0, 0, (10, 10), ()),
        ("Conv2D", (2, 4, 8, 8), 40, 512 * 9, (3, 3), (2, 9, 64)),
        ("ReLU", (2, 4, 8, 8), 0, 0, (3, 3), ()),
        ("AvgPool2D", (2, 4, 4, 4), 0, 0, (4, 4), ()),
        ("Conv2D", (2, 6, 2, 2), 114, 48 * 18, (8, 8), (2, 36, 4)),
        ("Flatten", (2, 24), 0, 0, (8, 8), ()),
        ("Linear", (2, 10), 250, 20 * 24, (10, 10), ()),
    ]
    assert [row.saved_bytes for row in report.rows] == [0, 800, 2048, 0, 512, 0, 192]
    assert report.rows[1].im2col_bytes == 2 * 9 * 64 * 4
    assert str(report).splitlines()[-3].split() == ["total", "404", "5,952", "3.5", "KiB"]


def test_channels_last_and_float64():
    first = summary(small_cnn(), (2, 1, 10, 10))
    last = summary(small_cnn("NHWC").astype("float64"), (2, 10, 10, 1))
    assert last.rows[1].output_shape == (2, 8, 8, 4)
    for a, b in zip(first.rows, last.rows, strict=True):
        assert (a.receptive_field, a.multiply_adds) == (b.receptive_field, b.multiply_adds)
        assert 2 * a.im2col_bytes == b.im2col_bytes


def test_functions_repeats_unused_layers_and_tuples():
    def forward(x, conv, unused):
        y = conv(F.gelu(x + conv(x)))
        return y, {"mean": y.mean()}

    model = Lambda(forward, nn.Conv1D(2, 2, 3, padding=1), nn.Linear(2, 2))
    model.parts[1].bias.requires_grad = False
    report = summary(model, (1, 2, 9))
    kinds = [row.kind for row in report.rows]
    assert kinds == ["Lambda", "Conv1D", "add", "gelu", "Conv1D", "mean"]
    assert report.rows[0].output_shape == ((1, 2, 9), ())
    assert [row.parameters for row in report.rows] == [0, 14, 0, 0, 0, 0]
    assert (report.parameters, report.trainable_parameters) == (20, 18)
    assert report.multiply_adds == 2 * 18 * 6
    assert "shared" in str(report).splitlines()[6]
    assert str(report).splitlines()[8].split()[-1] == "6"


def test_a_transposed_convolution():
    (row,) = summary(nn.ConvTranspose2D(4, 6, 3, stride=2, groups=2), (1, 4, 5, 5)).rows
    assert (row.multiply_adds, row.im2col_shape) == (100 * 3 * 9, (1, 6 * 9, 25))


def test_several_inputs_and_integer_inputs():
    assert summary(Lambda(lambda a, b: a @ b), [(2, 3), (3, 4)]).multiply_adds == 24
    embedding = Lambda(lambda x, table: table[x], nn.Parameter(minidl.ones(5, 3)))
    assert summary(embedding, (2, 7), dtype="int64").rows[0].output_shape == (2, 7, 3)


def conv(x, kernel=3, **options):
    return F.conv(x, minidl.ones(1, x.shape[1], kernel, kernel), **options)


FIELDS = {
    "strides": lambda x: conv(conv(x, stride=(2, 1), padding=1), dilation=(1, 2)),
    "wider than the image": lambda x: conv(conv(x, 9, padding=4), 9, padding=4),
    "residual": lambda x: x + conv(conv(x, padding=1), padding=1),
    "u-net": lambda x: conv(
        minidl.concatenate([x, F.interpolate(F.avg_pool(x, 2), scale_factor=2)], 1), 2
    ),
    "transposed": lambda x: F.conv_transpose(conv(x, stride=3), minidl.ones(1, 1, 3, 3), stride=2),
    "linear resize": lambda x: F.interpolate(F.avg_pool(x, 3), (5, 7), mode="linear"),
    "adaptive": lambda x: F.adaptive_avg_pool(conv(x), (3, 4)),
    "slice and pad": lambda x: conv(
        minidl.pad(conv(x)[:, :, ::2, [0, 5, 6]], [(0, 0), (0, 0), (1, 1), (0, 0)])
    ),
    "swapped axes": lambda x: conv(conv(x, stride=(1, 2)).swapaxes(2, 3), 2),
    "rows summed": lambda x: conv(x).sum(2),
    "product": lambda x: conv(x, stride=2) @ minidl.ones(5, 2),
}


@pytest.mark.parametrize("function", FIELDS.values(), ids=FIELDS)
def test_the_receptive_field_is_where_gradients_reach(function):
    x = minidl.ones(1, 1, 12, 12, requires_grad=True)
    y, widest = function(x).flatten(), np.zeros(2, int)
    for cell in y:
        (grad,) = minidl.grad(cell, [x], create_graph=True)
        widest = np.maximum(widest, np.ptp(np.argwhere(grad.numpy()[0, 0]), axis=0) + 1)
    assert summary(Lambda(function), (2, 1, 12, 12)).rows[0].receptive_field == tuple(widest)


def test_the_field_follows_an_update_in_place():
    def forward(x):
        y = conv(x, padding=1)
        y += conv(y, padding=1)
        return y

    assert summary(Lambda(forward), (1, 1, 8, 8)).rows[0].receptive_field == (5, 5)


def test_the_field_after_an_unknown_op_is_unknown():
    class Reverse(minidl.Op):
        def forward(self, x):
            return x[..., ::-1]

    report = summary(Lambda(lambda x: conv(conv(x).apply(Reverse()))), (1, 1, 8, 8))
    assert [(row.kind, row.receptive_field) for row in report.rows[1:]] == [
        ("conv", (3, 3)),
        ("Reverse", None),
        ("conv", None),
    ]


def test_a_batch_of_one_with_batch_norm():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1D(4))
    assert "eval mode, as it cannot train" in str(summary(model, (1, 3)))
    assert model[1].training
    assert "training mode" in str(summary(model, (2, 3)))


def test_times_are_measured_only_on_request(backend):
    assert summary(small_cnn(), (1, 1, 10, 10)).rows[1].forward_seconds is None
    with minidl.no_grad():
        report = summary(small_cnn(), (1, 1, 10, 10), timed=True)
    assert all(row.forward_seconds > 0 and row.backward_seconds > 0 for row in report.rows[1:])
    assert "backward ms" in report._repr_html_()


@pytest.mark.parametrize("shape", [(), 3, (None, 3), (-1, 3), (0, 3), (1.0, 3), np.ones((1, 3))])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(ValueError, match="input_shape must be"):
        summary(nn.Linear(3, 2), shape)


def test_errors_name_the_cause():
    with pytest.raises(TypeError, match=r"instance of nn\.Module"):
        summary(nn.Linear, (1, 3))
    with pytest.raises(ValueError, match="24 features") as caught:
        summary(small_cnn(), (1, 1, 12, 12))
    assert "in '5', on input (1, 1, 12, 12)" in caught.value.__notes__[0]


def test_a_loop_over_the_batch():
    model = Lambda(lambda x, layer: [layer(sample) for sample in x], nn.Identity())
    assert [row.kind for row in summary(model, (2, 3)).rows[1:]] == ["Index", "Identity"] * 2
