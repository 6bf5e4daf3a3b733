"""The functions that NumPy has give its results, and all give PyTorch's gradients."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidl

# Each is run with `m` as minidl and as NumPy, on x (3, 4, 5) and y (5, 2).
AS_NUMPY = [
    *(
        f"m.{name}(x)"
        for name in [
            "abs",
            "exp",
            "sin",
            "cos",
            "tanh",
            "sign",
            "floor",
            "ceil",
            "round",
            "isnan",
            "isfinite",
        ]
    ),
    *(f"m.{name}(abs(x) + 1)" for name in ("log", "log1p", "sqrt")),
    *(f"m.{name}(x)" for name in ("zeros_like", "ones_like", "flip")),
    *(
        f"m.{name}(x, axis={axis})"
        for name in ("cumsum", "cumprod", "sort", "prod", "flip")
        for axis in (None, 0, -1)
    ),
    "m.full_like(x, 3)",
    "m.round(x * 17, -1)",
    "m.round(x, 1)",
    "m.matmul(x, y)",
    "m.prod(x, (0, 2), keepdims=True)",
    "m.prod(x[:, :0], 1)",
    "m.take_along_axis(x, np.array([[[4, 0, -1]]]), 2)",
    "m.take_along_axis(x[:1], np.arange(6).reshape(3, 2, 1) % 4, 1)",
    "m.split(x, 2, 1)[1]",
    "m.split(x, [1, 3, 9], -1)[2]",
    "m.expand_dims(x, (0, -1))",
    "m.roll(x, 7)",
    "m.roll(x, (1, -6), (0, 2))",
    "m.repeat(x, 2)",
    "m.repeat(x, 3, 1)",
    "m.repeat(x, [2, 0, 1], 0)",
    "m.einsum('ijk,kl->lij', x, y)",
    "m.einsum('...k,kl', x, y)",
    "m.einsum('iij->ji', x[:, :3])",
    "m.einsum('ijk,kl,ijm->lm', x, y, x)",
    "m.einsum('ijk,ijk->', x, x[:1])",
    *(
        f"m.pad(x, {widths}, {mode!r})"
        for mode in ("edge", "reflect", "symmetric", "wrap")
        for widths in ((2, 1), (0, 7))
    ),
]


@pytest.mark.parametrize("text", AS_NUMPY)
@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_numpys_results(rng, text, dtype):
    x, y = (rng.normal(0, 1.3, shape).astype(dtype) for shape in [(3, 4, 5), (5, 2)])
    expected = eval(text, {"m": np, "np": np, "x": x, "y": y})
    found = eval(text, {"m": minidl, "np": np, "x": minidl.tensor(x), "y": minidl.tensor(y)})
    assert found.shape == expected.shape
    assert_allclose(found.numpy(), expected, 1e-6 if found.dtype == "float32" else 1e-12)


@pytest.mark.parametrize("text", [x for x in AS_NUMPY if not any(w in x for w in ("like", "m.is"))])
def test_gradients(rng, text):
    x, y = (
        minidl.tensor(rng.normal(0, 1, shape), requires_grad=True) for shape in [(3, 4, 5), (5, 2)]
    )
    assert minidl.gradcheck(
        lambda x, y: eval(text, {"m": minidl, "np": np, "x": x, "y": y}), [x, y]
    )


@pytest.mark.peers
@pytest.mark.parametrize(
    "text",
    [
        "logsumexp(x * 500, 1)",
        "logsumexp(x, (0, 2), True)",
        "topk(x, 2, 1)[0]",
        "topk(x, 3, -1, False).values",
        "topk(x, 2, 0).indices * x[:2]",
        "argsort(x, 1) * x",
        "cumprod(x * (x > -1), 2)",
        "prod(x * (x > -1), 1)",
        "norm(x)",
        "norm(x * 0)",
        *(f"norm(x, {p}, 1)" for p in (1, 2, 0.5, 3, "float('inf')")),
    ],
)
def test_pytorchs_results_and_gradients(rng, text):
    torch, array, outcomes = pytest.importorskip("torch"), rng.standard_normal((3, 4, 5)), []
    for module in (minidl, torch):
        x = module.tensor(array, requires_grad=True)
        y = eval(f"m.{text}", {"m": module, "x": x})
        y.sin().sum().backward()
        outcomes.append([y.detach().numpy(), x.grad.numpy()])
    for a, b in zip(*outcomes, strict=True):
        assert_allclose(a, b, atol=1e-9, strict=True)


def test_creation():
    assert_array_equal(minidl.eye(2, 3, 1).numpy(), np.eye(2, 3, 1, "f4"), strict=True)
    assert_array_equal(
        minidl.linspace(0, 1, 5).numpy(), np.linspace(0, 1, 5, dtype="f4"), strict=True
    )
    assert sorted(minidl.randperm(9).tolist()) == list(range(9))
    assert set(minidl.randint(2, 5, (20, 10)).flatten().tolist()) == {2, 3, 4}
    noise = minidl.randn_like(minidl.zeros(100, 50, dtype="float64"))
    assert (noise.shape, noise.dtype, round(noise.std().item(), 1)) == ((100, 50), "float64", 1)
    assert minidl.allclose(noise, noise + 1e-9) and not minidl.allclose(noise, noise + 1e-3)


def test_equal_elements_keep_their_order_and_nan_is_largest():
    x = minidl.tensor([1.0, np.nan, 3.0, 1.0, 3.0])
    assert minidl.argsort(x).tolist() == [0, 3, 2, 4, 1]
    assert minidl.topk(x, 4).indices.tolist() == [1, 2, 4, 0]


def test_a_star_import_leaves_pythons_abs_and_round_alone():
    names = {}
    exec("from minidl import *\nfound = round(abs(-1.26), 1)", names)
    assert type(names["found"]) is float


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cumsum(x, 2)", "cumsum: axis 2"),
        ("sort(x, (0, 1))", "sort: axis must be one integer"),
        ("topk(x, 4)", "k=4 is more than the 3"),
        ("split(x, 2, 1)", "does not divide into 2"),
        ("take_along_axis(x, x, 1)", "indices must be integers"),
        ("take_along_axis(x, [0], 1)", "do not fit"),
        ("take_along_axis(x, [[3]], 1)", "out of"),
        ("repeat(x, -1)", "repeats"),
        ("repeat(x, [1, 2], 1)", "2 counts for an axis of length 3"),
        ("roll(x, 0.5, 0)", "shift must be an integer"),
        ("einsum('ij,ij,k', x, x)", "do not fit"),
        ("einsum('ij,jk', x, x)", "'j' .* has two lengths"),
        ("einsum('ij->k', x)", "new letter"),
        ("norm(x, 'fro')", "p must be a number"),
        ("randint(3, 3, (2,))", "low must be below high"),
        ("randint(0, 300, (2,), 'uint8')", "cannot hold"),
        ("linspace(0, 1, -1)", "num"),
    ],
)
def test_bad_arguments_are_named(text, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        eval(text, vars(minidl) | {"x": minidl.ones(2, 3)})
