"""What the layers beyond classifiers promise by themselves, and what they refuse."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidl
from minidl import nn, optim
from minidl.nn import functional as F


def network():
    inner = nn.Sequential(nn.Conv2D(1, 2, 3), nn.BatchNorm2D(2))
    return nn.Sequential(inner, nn.Flatten(), nn.Linear(8, 3))


def test_apply_visits_each_module_once_and_inner_ones_first():
    model, seen = network(), []
    model.append(model[1])
    model[0].owner = model
    assert model.apply(seen.append) is model
    assert seen == [model[0][0], model[0][1], model[0], model[1], model[2], model]
    assert [name for name, _ in model.named_children()] == ["0", "1", "2"]
    assert model.children() == model.layers[:3]


@pytest.mark.parametrize("wrap", [lambda model: model, minidl.compile])
def test_a_frozen_part_keeps_its_weights_and_statistics_in_training_mode(wrap):
    model = wrap(network())
    optimizer = optim.AdamW(model.parameters())

    def changed_by_a_step():
        before = model.train().state_dict()
        model(minidl.randn(4, 1, 4, 4)).sin().sum().backward()
        optimizer.step()
        return {key[0] for key, x in model.state_dict().items() if (x != before[key]).any()}

    assert changed_by_a_step() == {"0", "2"}
    model[0].freeze()
    assert changed_by_a_step() == {"2"}
    x = minidl.randn(4, 1, 4, 4)
    assert_allclose(model.train()(x).numpy(), model.eval()(x).numpy(), atol=1e-5)
    model.unfreeze()
    assert changed_by_a_step() == {"0", "2"}


def test_loading_without_strict_reports_what_it_skipped():
    model, state = network(), network().state_dict()
    state["head"] = state.pop("2.bias")
    assert model.load_state_dict(state, strict=False) == (["2.bias"], ["head"])
    assert_array_equal(model[2].weight.numpy(), state["2.weight"].numpy())
    with pytest.raises(ValueError, match=r"'2\.weight' has shape"):
        model.load_state_dict({"2.weight": minidl.ones(8)}, strict=False)


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_dropout2d_drops_whole_channels(data_format):
    layer, x = nn.Dropout2D(0.25, data_format=data_format), minidl.ones(40, 30, 2, 30)
    y = np.moveaxis(layer(x).numpy(), 1 if data_format == "NCHW" else 3, 1).reshape(1200, -1)
    assert (y == y[:, :1]).all()
    assert_allclose(np.unique(y), [0, 4 / 3])
    assert abs((y == 0).mean() - 0.25) < 0.04
    assert layer.eval()(x) is x


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (4, 2, 3, 3)])
def test_orthogonal(shape):
    matrix = nn.init.orthogonal_(minidl.zeros(shape), 2).numpy().reshape(shape[0], -1)
    assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, 1e-5)


def test_the_padding_row_of_an_embedding_stays_zero():
    layer = nn.Embedding(4, 3, padding_idx=-1)
    layer([[3, 1], [3, 3]]).sum().backward()
    optim.SGD(layer.parameters(), 1).step()
    assert (layer.weight == 0).all(1).tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("layer", "inputs"),
    [
        (nn.PixelShuffle(2), [minidl.ones(2, 8, 3, 5)]),
        (nn.PixelShuffle(2, data_format="NHWC"), [minidl.ones(2, 3, 5, 8)]),
        (nn.MaxUnpool2D(3, 2, 1), [minidl.ones(2, 1, 3, 5), minidl.zeros(2, 1, 3, 5, dtype="i8")]),
        (nn.Embedding(3, 4), [minidl.zeros(2, 5, dtype="uint8")]),
        (
            nn.Conv2D(8, 1, 3, 2, "same", padding_mode="circular", data_format="NHWC"),
            [minidl.ones(2, 4, 5, 8)],
        ),
    ],
)
def test_output_shape(on_cpu, layer, inputs):
    layer, inputs = layer.to("cpu"), [x.to("cpu") for x in inputs]
    assert layer.output_shape(inputs[0].shape) == layer(*inputs).shape


def test_an_infinity_reaches_only_the_pixels_that_read_it(backend):
    x = minidl.ones(1, 1, 80, 80)
    x[0, 0, 40, 40] = np.inf
    assert (~minidl.isfinite(F.interpolate(x, scale_factor=2, mode="bilinear"))).sum().item() == 16


@pytest.mark.parametrize(
    "name", ["leaky_relu", "relu6", "elu", "gelu", "silu", "softplus", "hardsigmoid", "hardswish"]
)
def test_large_and_small_inputs_agree_on_extreme_numbers(backend, name):
    numbers = [0, 1e-30, 1e-3, 3, 6, 20, 87, 88.5, 90, 1e4, 1e30, np.nan]
    outcomes = []
    for copies in (1, 200):
        x = minidl.tensor((numbers + [-n for n in numbers]) * copies, requires_grad=True)
        y = getattr(F, name)(x)
        y.backward(minidl.ones_like(y))
        outcomes.append([y.numpy()[-24:], x.grad.numpy()[-24:]])
    assert_allclose(*outcomes, rtol=2e-6, atol=5e-7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("F.leaky_relu(x, True)", "negative_slope must be a number"),
        ("F.softplus(x, 0)", "beta"),
        ("F.prelu(x, minidl.ones(3))", r"one per channel: a weight of shape \(4,\)"),
        ("F.dropout2d(x[0, 0])", "expected an input"),
        ("F.group_norm(x, 3)", "num_groups=3 must divide the 4"),
        ("nn.GroupNorm(2, 6, affine=False)(x)", "expected 6 channels"),
        ("F.instance_norm(x[..., :1, :1])", "more than one pixel"),
        ("F.instance_norm(x, use_input_stats=False)", "running_mean"),
        ("nn.Embedding(3, 2)([0, 3])", "between 0 and 2, got 3"),
        ("nn.Embedding(3, 2)([-1])", "between 0 and 2, got -1"),
        ("nn.Embedding(3, 2)([1.0])", "must be integers"),
        ("nn.Embedding(3, 2, 3)", "padding_idx"),
        ("F.one_hot([0, 4], 4)", "between 0 and 3, got 4"),
        ("F.cosine_similarity(x, x[:, :3])", "do not broadcast"),
        ("F.scaled_dot_product_attention(x, x[..., :2], x)", "expected a query"),
        ("F.scaled_dot_product_attention(x, x, x, x[..., :2] > 0)", "attn_mask of shape"),
        ("F.scaled_dot_product_attention(x, x, x, x.astype('i8'))", "attn_mask holds bools"),
        ("nn.MultiheadAttention(6, 4)", "num_heads=4 must divide"),
        ("nn.MultiheadAttention(3, 1)(x, x, x)", "batch_first=False"),
        ("nn.MultiheadAttention(3, 1)(x[0], x[0], x[0], x[0, 0] > 0)", "key_padding_mask"),
        ("F.pixel_shuffle(x, 3)", "upscale_factor=3"),
        ("F.pixel_unshuffle(x, 2)", "downscale_factor=2"),
        ("F.max_unpool(x, x.astype('i8') * 36, 2)", "between 0 and 35, got 36"),
        ("F.max_unpool(x, x.astype('i8'), 2, output_size=(9, 6))", "output_size"),
        ("F.binary_cross_entropy(x * 2, x)", "probabilities must lie between 0 and 1, got 2"),
        ("F.kl_div(x, -x)", "the target must lie"),
        ("F.huber_loss(x, x, delta=0)", "delta"),
        ("F.smooth_l1_loss(x, x[0])", "does not broadcast"),
        ("F.cross_entropy(x, x, ignore_index=1)", "ignore_index needs integer labels"),
        ("F.cross_entropy(x[:, :, 0, 0], [255, 7], ignore_index=255)", "label 7 is out of range"),
        ("nn.Conv2D(1, 1, 3, padding_mode='edge')", "padding_mode"),
        ("nn.init.kaiming_normal_(x, mode='in')", "mode"),
        ("nn.init.xavier_normal_(x[0, 0, 0])", "two axes"),
        ("nn.init.normal_(nn.ReLU())", "expected a Tensor"),
        ("nn.init.calculate_gain('gelu')", "nonlinearity"),
        ("nn.init.trunc_normal_(x, a=1, b=0)", "a below b"),
    ],
)
def test_bad_arguments_are_named(text, message):
    with pytest.raises((ValueError, TypeError), match=message):
        eval(text, globals() | {"x": minidl.ones(2, 4, 3, 3)})


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "dilation"),
    [((4, 7), 2, 1, (1, 2)), ((9, 10), 2, 2, 2), ((11, 12), 3, (2, 3), (3, 2))],
)
def test_unpooling_undoes_a_dilated_pool(size, kernel, stride, dilation):
    x = minidl.rand(2, 3, *size) + 1
    y, indices = F.max_pool(x, kernel, stride, dilation=dilation, return_indices=True)
    expected, places = np.zeros((2, 3, x[0, 0].size), "f4"), indices.flatten(2).numpy()
    np.put_along_axis(expected, places, y.flatten(2).numpy(), 2)
    found = F.max_unpool(y, indices, kernel, stride, output_size=size)
    np.testing.assert_allclose(found.flatten(2).numpy(), expected, 1e-6)
