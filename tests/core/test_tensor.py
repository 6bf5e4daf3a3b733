"""A Tensor behaves like a NumPy array, except that float64 never appears by accident."""

import copy
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidl
from minidl import Tensor, nn, tensor

CUBE = np.random.default_rng(0).uniform(-2, 2, (2, 3, 4))


def same(result, expected):
    assert isinstance(result, Tensor)
    assert (result.shape, result.dtype) == (np.shape(expected), np.asarray(expected).dtype)
    assert_allclose(result.numpy(), expected, rtol=1e-12, atol=1e-14)


ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
@pytest.mark.parametrize("other", [2, 0.5, np.float64(1.5), [1, 2, 3, 4], abs(CUBE[0, :, :1])])
def test_operators_on_either_side(name, other):
    f, x = getattr(operator, name), abs(CUBE)
    same(f(tensor(x), other), f(x, other))
    same(f(other, tensor(x)), f(other, x))
    same(f(tensor(x), tensor(other, "float64")), f(x, other))


@pytest.mark.parametrize("name", ["and_", "or_", "xor"])
def test_logic(name):
    f, a, b = getattr(operator, name), CUBE > 0, CUBE[0] < 1
    same(f(~tensor(a), tensor(b)), f(~a, b))
    same(f(True, tensor(b)), f(True, b))


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "sin", "cos", "tanh", "abs"])
def test_elementwise_methods(name):
    x = abs(CUBE) if name in ("log", "sqrt") else CUBE
    same(getattr(tensor(x), name)(), getattr(np, name)(x))


@pytest.mark.parametrize("name", ["sum", "mean", "var", "std", "max", "min", "any", "all"])
@pytest.mark.parametrize("axis", [None, 0, -1, (2, 0), ()])
@pytest.mark.parametrize("keepdims", [False, True])
def test_reductions(name, axis, keepdims):
    x = CUBE.round() if name in ("any", "all") else CUBE
    same(getattr(tensor(x), name)(axis, keepdims), getattr(x, name)(axis, keepdims=keepdims))


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("axis", [None, 1, -1])
@pytest.mark.parametrize("keepdims", [False, True])
def test_positions_take_the_first_of_equals(name, axis, keepdims):
    x = CUBE.round()
    same(getattr(tensor(x), name)(axis, keepdims), getattr(x, name)(axis, keepdims=keepdims))


EXPRESSIONS = """
-x ; +x ; abs(x) ; x.T ; x.copy() ; x.var(1, ddof=1) ; x.astype("int32") ; x.astype(bool)
x.clip(-1, 0.5) ; x.clip(None, 0) ; x.clip(1, 0) ; x.clip(x[0], None)
x.reshape(4, -1) ; x.reshape((24,)) ; x.T.reshape(6, 4) ; x.flatten() ; x[0, 0, 0].flatten()
x.transpose() ; x.transpose(1, -1, 0) ; x.transpose((2, 0, 1)) ; x.swapaxes(0, -1)
x[:1, :, :1].squeeze() ; x[:1, :, :1].squeeze(-1) ; x[:0].sum(0) ; x[0, 0, 0].sum()
x[1] ; x[-1, 2, 3] ; x[..., None, ::-2] ; x[[0, 0, 1]] ; x[[0, 1], :, [3, 0]] ; x[[]] ; x[()]
x[x > 0] ; x[:, [True, False, True]] ; x[x[:, 0, 0].argmax()] ; x[:, np.array([[0], [2]])]
x @ x[0].T ; x[0, 0] @ x[0, 1] ; x @ x[0, 0] ; x[0, :, 0] @ x ; np.ones((5, 3)) @ x
m.concatenate([x, x[:, :1]], 1) ; m.concatenate([x, CUBE], axis=-1) ; m.stack([x, x], -1)
m.stack(list(x), axis=1) ; m.where(x > 0, x, 0) ; m.where(CUBE > 0, 1, x[0]) ; m.where(x > 0, 1, 2)
m.maximum(x, 0) ; m.minimum(x[0], x) ; m.maximum(np.nan, x) ; m.pad(x, 1) ; m.pad(x, (0, 2), "edge")
m.pad(x[0], [(1, 0), (2, 3)], constant_values=7) ; m.pad(x, 2, "reflect") ; m.pad(x, 5, "wrap")
"""


@pytest.mark.parametrize("text", EXPRESSIONS.strip().replace("\n", " ; ").split(" ; "))
def test_an_expression_gives_what_numpy_gives(text):
    expected = eval(text, globals(), {"x": CUBE, "m": np})
    same(eval(text, globals(), {"x": tensor(CUBE), "m": minidl}), expected)


def test_methods_that_numpy_spells_differently():
    same(tensor(CUBE).flatten(start_axis=1), CUBE.reshape(2, 12))
    same(tensor(CUBE[0, 0]).broadcast_to((5, 4)), np.broadcast_to(CUBE[0, 0], (5, 4)))


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("tensor(1.0)", "float32"),
        ("tensor([1, 2.5])", "float32"),
        ("tensor([1, 2])", "int64"),
        ("tensor([True])", "bool"),
        ("tensor(np.ones(2))", "float64"),
        ("tensor(np.ones(2, '>f4'))", "float32"),
        ("tensor([single.sum(), single.max()])", "float32"),
        ("minidl.zeros(2) + minidl.ones((1, 2)) + minidl.full(2, 3) + minidl.arange(2)", "float32"),
        ("minidl.rand(2) + minidl.randn(2)", "float32"),
        ("single / np.sqrt(2)", "float32"),
        ("np.ones(2) * single", "float32"),
        ("single ** np.float64(2)", "float32"),
        ("single * tensor([1, 2])", "float32"),
        ("single.clip(np.float64(0), np.ones(2))", "float32"),
        ("minidl.concatenate([single, np.ones(2)])", "float32"),
        ("minidl.where(single > 0, 1.0, np.zeros(2))", "float32"),
        ("single + tensor(np.ones(2))", "float64"),
        ("single.astype('float16') * 2.5", "float16"),
        ("pixels / 255", "float32"),
        ("pixels * 0.5", "float32"),
        ("pixels * np.ones(2)", "float32"),
        ("pixels ** 0.5", "float32"),
        ("pixels.mean() + pixels.var() + pixels.exp() + pixels.sqrt()", "float32"),
        ("(single > 0).mean()", "float32"),
        ("pixels + 1", "uint8"),
        ("pixels * 300", "int64"),
        ("pixels.sum() * -1", "float32"),
        ("(single > 0).sum()", "int64"),
    ],
)
def test_dtype_rules(text, dtype):
    names = {"single": tensor([1.0, 2.0]), "pixels": tensor([0, 4], "uint8")}
    assert eval(text, globals(), names).dtype == dtype


def test_values_survive_the_choice_of_dtype():
    assert (tensor([255], "uint8") * 300).item() == 76500
    assert (tensor([0.0], "float64") + 0.1).item() == 0.1
    half = tensor(np.tile([-30, 50], 5000), "float16")
    assert (half.mean().item(), half.var().item()) == (10, 1600)


def test_assigning_data_keeps_floats():
    x = tensor([0.0, 0.0], "float64", requires_grad=True)
    x.data = [0.1, 1]
    assert x.dtype == np.float64 and x.tolist() == [0.1, 1]
    x.data = np.array([1, 2])
    assert x.dtype == np.float64
    x.data = np.ones(2, np.float32)
    assert x.dtype == np.float32


def test_creation():
    assert minidl.arange(1, 2, 0.5).tolist() == [1, 1.5]
    assert minidl.arange(3, dtype="int64").tolist() == [0, 1, 2]
    assert minidl.full((1, 2), 7).tolist() == [[7, 7]]
    assert minidl.zeros(()).shape == minidl.rand().shape == minidl.randn(()).shape == ()
    uniform, normal = minidl.rand(20000, dtype="float16").numpy(), minidl.randn(20000).numpy()
    assert uniform.min() >= 0 and uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.01
    assert abs(normal.mean()) < 0.03 and abs(normal.std() - 1) < 0.03


def test_tensor_and_numpy_copy_but_detach_shares():
    array = np.ones(2)
    x = tensor(array, requires_grad=True)
    array[0] = x.numpy()[1] = 5
    assert x.tolist() == [1, 1]
    assert x.detach().data is x.data and not x.detach().requires_grad


@pytest.mark.usefixtures("on_cpu")
def test_python_protocols():
    x = tensor([[1.5, 2.0]])
    assert (len(x), x.ndim, x.size, x.device) == (1, 2, 2, "cpu")
    assert [float(cell) for cell in x[0]] == [1.5, 2] and int(x[0, 0]) == 1
    assert f"{x.sum():.2f}" == "3.50" and "abc"[tensor(1)] == "b"
    assert 2 in x and 3 not in x and x.sum() > 3
    assert x not in (None, "text", object()) and x.sum() == pytest.approx(3.5)
    assert repr(tensor([1.0], "float64", True)) == "tensor([1.], dtype=float64, requires_grad=True)"


@pytest.mark.parametrize("name", ["sum", "mean", "std", "max", "argmin", "all", "shape", "exp"])
@pytest.mark.filterwarnings("ignore:.*no gradient flows")
def test_numpy_functions_take_tensors(name):
    result = getattr(np, name)(tensor(CUBE, requires_grad=True))
    assert not isinstance(result, Tensor)
    assert_array_equal(result, getattr(np, name)(CUBE))


@pytest.mark.filterwarnings("ignore:.*no gradient flows")
def test_numpy_functions_take_tensors_in_lists_and_keywords():
    x = tensor(CUBE)
    assert_array_equal(np.stack([x, x]), np.stack([CUBE, CUBE]))
    assert np.average(CUBE, weights=abs(x)) == np.average(CUBE, weights=abs(CUBE))


@pytest.mark.usefixtures("on_cpu")
def test_asarray_is_a_view_that_cannot_be_written():
    x = tensor([1.0, 2.0], requires_grad=True)
    assert np.shares_memory(np.asarray(x), x.data) and not np.asarray(x).flags.writeable
    assert np.array(x).flags.writeable and not np.shares_memory(np.array(x), x.data)
    assert np.asarray(x, np.float64).dtype == np.float64


@pytest.mark.usefixtures("on_cpu")
def test_dlpack_shares_memory_with_numpy():
    x, array = tensor(CUBE), CUBE.copy()
    assert np.shares_memory(np.from_dlpack(x), x.data)
    assert np.shares_memory(minidl.from_dlpack(array).data, array)


@pytest.mark.peers
@pytest.mark.usefixtures("on_cpu")
def test_dlpack_shares_memory_with_torch():
    torch = pytest.importorskip("torch")
    ours, theirs = minidl.zeros(2, 3), torch.zeros(2, 3)
    torch.from_dlpack(ours.T)[2, 0] = 1
    minidl.from_dlpack(theirs.T)[2, 0] = 1
    assert ours.tolist() == theirs.tolist() == [[0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_clone_is_independent(clone):
    x = nn.Parameter([1.0, 2.0])
    x.grad, x.note = tensor([3.0, 4.0]), "kept"
    twin = clone(x)
    assert type(twin) is nn.Parameter and twin.requires_grad and twin.note == "kept"
    twin.data[...] = twin.grad.data[...] = 0
    assert (x.tolist(), x.grad.tolist()) == ([1, 2], [3, 4])


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("x + minidl.ones(4)", ValueError, r"Add.*\(2, 3\) and \(4,\)"),
        ("x @ x", ValueError, r"matmul.*\(2, 3\)"),
        ("x.reshape(4)", ValueError, r"\(2, 3\)"),
        ("x.reshape(1.5, 4)", TypeError, "integers"),
        ("x.sum(2)", ValueError, "axis 2"),
        ("x.transpose(0)", ValueError, "swapaxes"),
        ("x.squeeze(0)", ValueError, "length 1"),
        ("x[2]", IndexError, r"\(2, 3\)"),
        ("x[[0.5]]", IndexError, "integer"),
        ("x[:0].max()", ValueError, "zero-size"),
        ("x.item()", ValueError, "one element"),
        ("bool(x)", ValueError, "one element"),
        ("x + 'a'", TypeError, "dtype"),
        ("x.to('gpu')", ValueError, '"cuda"'),
        ("tensor([1j])", TypeError, "complex"),
        ("tensor([1], requires_grad=True)", TypeError, "float"),
        ("minidl.stack([x, x.T])", ValueError, "shapes"),
        ("minidl.concatenate([])", ValueError, "at least one"),
        ("minidl.pad(x, -1)", ValueError, "negative"),
        ("minidl.from_dlpack([1])", TypeError, "list"),
        ("minidl.manual_seed(-1)", ValueError, "seed"),
    ],
)
def test_errors_name_the_cause(text, error, words):
    with pytest.raises(error, match=words):
        eval(text, globals(), {"x": minidl.ones(2, 3)})


@pytest.mark.parametrize("value", [2.0, 0.1, 3e19])
def test_the_gradient_of_a_deviation_of_zero_is_zero(value):
    x = tensor([[value] * 3, [1, 2, 3]], requires_grad=True)
    x.std(1, ddof=1).sum().backward()
    assert_allclose(x.grad.numpy(), [[0, 0, 0], [-0.5, 0, 0.5]], atol=1e-6)


@pytest.mark.parametrize(
    ("size", "dtype"), [(3e19, "float32"), (1e-30, "float32"), (300, "float16")]
)
def test_a_deviation_whose_square_is_out_of_range(size, dtype):
    assert tensor([size, -size], dtype).std().item() == pytest.approx(size, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    "function",
    [np.exp, np.mean, lambda w: np.maximum(1, w), lambda w: np.stack([w, w]), np.add.reduce],
)
def test_numpy_warns_when_it_loses_a_gradient(function, recwarn):
    w = minidl.ones(2, requires_grad=True)
    with pytest.warns(UserWarning, match="no gradient flows.*detach") as caught:
        assert_array_equal(function(w), function(np.ones(2, "f4")))
    assert caught[0].filename == __file__
    with minidl.no_grad():
        function(w)
    function(w.detach()), np.argmax(w), np.isnan(w), np.zeros_like(w), np.asarray(w)
    assert not recwarn
