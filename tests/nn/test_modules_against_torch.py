"""Initial weights, results, `state_dict` keys and weight files, compared with PyTorch's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidl
from minidl import nn

pytestmark = pytest.mark.peers


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def both(torch, text):
    """The module that `text` builds, in minidl and in PyTorch."""
    theirs = text.replace("1D", "1d").replace("2D", "2d").replace("3D", "3d")
    return eval(text, dict(vars(nn))), eval(theirs, dict(vars(torch.nn)))


@pytest.mark.parametrize(
    "text",
    [
        "Linear(30, 400)",
        "Conv1D(6, 400, 5, bias=False)",
        "Conv2D(8, 400, (3, 2), groups=2)",
        "Conv3D(2, 400, 2)",
        "ConvTranspose2D(6, 400, 3, groups=2)",
        "BatchNorm2D(3)",
        "LayerNorm((2, 3))",
        "GroupNorm(2, 4)",
        "InstanceNorm2D(3, affine=True, track_running_stats=True)",
        "PReLU(3, 0.1)",
        "MultiheadAttention(64, 4)",
    ],
)
def test_initial_weights(torch, text):
    ours, theirs = (module.state_dict() for module in both(torch, text))
    assert list(ours) == list(theirs)
    for name in ours:
        a, b = ours[name].numpy(), theirs[name].numpy()
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        quantiles = [np.quantile(x, [0, 0.25, 0.5, 0.75, 1]) for x in (a, b)]
        assert_allclose(*quantiles, atol=0.2 * abs(b).max())
        assert_allclose(abs(a).max(), abs(b).max(), rtol=0.02)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("BatchNorm1D(3)", (5, 3)),
        ("BatchNorm1D(3, momentum=None)", (2, 3, 4)),
        ("BatchNorm2D(3, eps=0.1, momentum=0.3)", (2, 3, 4, 5)),
        ("BatchNorm2D(3, affine=False)", (1, 3, 4, 5)),
        ("BatchNorm2D(3, track_running_stats=False)", (2, 3, 4, 5)),
        ("BatchNorm3D(3)", (2, 3, 2, 4, 3)),
        ("InstanceNorm2D(3)", (2, 3, 4, 5)),
        ("GroupNorm(2, 6, eps=0.1)", (2, 6, 4, 5)),
        ("GroupNorm(1, 6, affine=False)", (2, 6)),
        ("Sequential(PReLU(4), ELU(0.5), PixelShuffle(2), Softplus(2.0))", (2, 4, 3, 2)),
        ("Sequential(Hardswish(), ReLU6(), Dropout2D(0.0))", (2, 4, 3, 2)),
        ("Conv1D(3, 2, 3, padding=2, padding_mode='circular')", (2, 3, 5)),
        ("Conv2D(3, 2, 3, 2, (1, 2), 1, 1, True, 'reflect')", (2, 3, 4, 5)),
        ("Conv2D(3, 2, (2, 4), padding='same', padding_mode='replicate')", (2, 3, 4, 5)),
        ("Conv3D(3, 2, 2, padding=1, dilation=2, padding_mode='reflect')", (1, 3, 3, 4, 2)),
        ("LayerNorm(4)", (2, 3, 4)),
        ("LayerNorm((3, 4), eps=0.1, bias=False)", (2, 3, 4)),
        ("LayerNorm(4, elementwise_affine=False)", (2, 4)),
        ("Sequential(Linear(4, 5), GELU(), SiLU(), Softmax(1), Flatten())", (2, 3, 4)),
        ("Sequential(LeakyReLU(), GELU('tanh'), Tanh(), Sigmoid(), LogSoftmax(0))", (3, 4)),
    ],
)
def test_results_gradients_and_buffers(torch, rng, text, shape):
    ours, theirs = both(torch, text)
    ours.astype("float64"), theirs.double()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    for step, training in enumerate([True, True, False, True, True, False]):
        if step == 4:  # a common way to freeze the statistics
            ours.track_running_stats = theirs.track_running_stats = False
        x = rng.normal(1, 2, shape)
        a, b = minidl.tensor(x, requires_grad=True), torch.tensor(x, requires_grad=True)
        y, expected = ours.train(training)(a), theirs.train(training)(b)
        (y.sin().sum().backward(), expected.sin().sum().backward())
        assert_allclose(y, expected.detach(), atol=1e-10)
        for p, q in zip([a, *ours.parameters()], [b, *theirs.parameters()], strict=True):
            assert_allclose(p.grad, q.grad, atol=1e-9)
        for name, value in theirs.state_dict().items():
            assert_allclose(ours.state_dict()[name], value, atol=1e-10)


def test_instance_norm_with_running_statistics(torch, rng):
    ours, theirs = both(torch, "InstanceNorm2D(3, 0.1, 0.3, True, True)")
    for training in [True, True, False]:
        x = rng.normal(1, 2, (2, 3, 4, 5)).astype("f4")
        expected = theirs.train(training)(torch.tensor(x)).detach()
        assert_allclose(ours.train(training)(x), expected, atol=1e-5)
        for name, value in theirs.state_dict().items():
            assert_allclose(ours.state_dict()[name], value, atol=1e-6)


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("masks", ["none", "bool", "float", "each head"])
def test_multihead_attention(torch, rng, batch, batch_first, masks):
    text = f"MultiheadAttention(6, 2, bias={masks != 'bool'}, batch_first={batch_first})"
    ours, theirs = both(torch, text)
    ours.astype("float64"), theirs.double()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    shapes = [(*batch, n, 6) if batch_first else (n, *batch, 6) for n in (4, 5, 5)]
    pairs = (2 * np.prod(batch, dtype=int), 4, 5) if masks == "each head" else (4, 5)
    given = {"key_padding_mask": rng.random((*batch, 5)), "attn_mask": rng.random(pairs)}
    if masks != "float":
        given = {name: (x < 0.3) & (np.arange(5) > 0) for name, x in given.items()}
    arrays, outcomes = [rng.standard_normal(shape) for shape in shapes], []
    for module, tensor in [(ours, minidl.tensor), (theirs, torch.tensor)]:
        inputs = [tensor(x, requires_grad=True) for x in arrays]
        options = {} if masks == "none" else {name: tensor(x) for name, x in given.items()}
        y, weights = module(*inputs, **options, average_attn_weights=masks != "float")
        (y.sin().sum() + weights.sin().sum()).backward()
        grads = [x.grad for x in (*inputs, *module.parameters())]
        outcomes.append([x.detach().numpy() for x in (y, weights, *grads)])
    for a, b in zip(*outcomes, strict=True):
        assert_allclose(a, b, atol=1e-10, strict=True)


@pytest.mark.parametrize(
    "call",
    [
        "zeros_(w)",
        "ones_(w)",
        "constant_(w, 0.3)",
        "uniform_(w, -1, 3)",
        "normal_(w, 1, 2)",
        "trunc_normal_(w, 0.5, 2)",
        "trunc_normal_(w, 0, 1, 1, 3)",
        "xavier_uniform_(w, calculate_gain('tanh'))",
        "xavier_normal_(w, calculate_gain('leaky_relu', 0.5))",
        "kaiming_uniform_(w, 2)",
        "kaiming_normal_(w, mode='fan_out', nonlinearity='relu')",
        "kaiming_normal_(w, nonlinearity='conv2d')",
        "orthogonal_(w, 2)",
    ],
)
def test_init_draws_from_the_same_distribution(torch, call):
    ours, theirs = nn.Parameter(minidl.rand(200, 50, 3, 2)), torch.rand(200, 50, 3, 2)
    assert eval(call, vars(nn.init) | {"w": ours}) is ours
    eval(call, vars(torch.nn.init) | {"w": theirs})
    quantiles = [np.quantile(x.numpy(), [0.02, 0.25, 0.5, 0.75, 0.98]) for x in (ours, theirs)]
    assert_allclose(*quantiles, atol=0.05 * theirs.std().item() + 1e-7)


NETWORK = """Sequential(
    Sequential(Conv2D(2, 4, (3, 2), groups=2), BatchNorm2D(4), ReLU()), MaxPool2D(2),
    ConvTranspose2D(4, 3, 2), Flatten(), Linear(36, 5), LayerNorm(5))"""


def assert_same_predictions(torch, ours, theirs):
    x = torch.randn(3, 2, 6, 7)
    assert_allclose(ours.eval()(x.numpy()), theirs.eval()(x).detach(), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_weights_come_from_torch(torch, tmp_path, dtype):
    from safetensors.torch import save_file

    ours, theirs = both(torch, NETWORK)
    theirs(torch.randn(4, 2, 6, 7))
    save_file(theirs.to(getattr(torch, dtype)).state_dict(), tmp_path / "w", {"format": "pt"})
    ours.load_state_dict(minidl.load(tmp_path / "w"))
    for name, value in theirs.float().state_dict().items():
        assert_array_equal(ours.state_dict()[name].numpy(), value.numpy(), strict=True)
    assert_same_predictions(torch, ours, theirs)


def test_weights_go_to_torch(torch, tmp_path):
    from safetensors.torch import load_file

    ours, theirs = both(torch, NETWORK)
    ours(minidl.randn(4, 2, 6, 7))
    minidl.save(ours.state_dict(), tmp_path / "w")
    theirs.load_state_dict(load_file(tmp_path / "w"))
    assert theirs[0][1].num_batches_tracked == 1
    assert_same_predictions(torch, ours, theirs)
