"""A program spoils each solution in many small ways, and the checker must catch every real change.

Whether a mutant changes the result is decided here, on random inputs that the checker never sees.
A few mutants of each solution are tried, or all of them with MINIDL_ALL_MUTANTS=1.
"""

import ast
import os
import random
from unittest import mock

import numpy as np
import pytest

import minidl
from minidl import Tensor, nn
from minidl.core import window as windows
from minidl.course import EXERCISES, exercise
from minidl.course.checking import BY_NAME
from minidl.course.engine import Value
from minidl.course.exercise import Stopped, guarded, smallest_fault

FEW = 6
OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}
OPERATORS |= {ast.Pow: ast.Mult, ast.MatMult: ast.Mult, ast.FloorDiv: ast.Mult}
COMPARISONS = {ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.Gt: ast.GtE, ast.GtE: ast.Lt}
COMPARISONS |= {ast.NotIn: ast.In, ast.IsNot: ast.Is}
METHODS = {"sum": "mean", "mean": "sum", "max": "min", "argmax": "argmin", "var": "std"}
METHODS |= {"zeros": "ones", "zeros_like": "ones_like", "maximum": "minimum", "exp": "sqrt"}


def changed(node, **fields):
    return type(node)(**{**dict(ast.iter_fields(node)), **fields})


def variants(node, names):
    """What may stand in place of one node. `names` are the variables of its function."""
    match node:
        case ast.BinOp(left, op, right):
            yield from (left, right, changed(node, left=right, right=left))
            yield changed(node, op=OPERATORS[type(op)]())
        case ast.AugAssign(target, op, value):
            yield from (ast.Assign([target], value), changed(node, op=OPERATORS[type(op)]()))
        case ast.Assign([ast.Subscript(ast.Name(name))]):
            yield changed(node, targets=[ast.Name(name, ast.Store())])
        case ast.Compare(ops=[op]):
            yield changed(node, ops=[COMPARISONS[type(op)]()])
        case ast.UnaryOp(operand=operand):
            yield operand
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value)):
            yield from (ast.Constant(value + 1), ast.Constant(value - 1))
        case ast.Constant(float(value)):
            yield from (ast.Constant(value * 0.9), ast.Constant(0.0))
        case ast.Name(name, ast.Load()) if name in names:
            yield ast.Name(names[names.index(name) - 1], ast.Load())
        case ast.Call(function, arguments, keywords):
            yield from arguments[:1]
            yield from [changed(node, keywords=keywords[:-1])] * bool(keywords)
            yield from [changed(node, args=arguments[:-1])] * (len(arguments) > 1)
            yield from [changed(node, args=arguments[::-1])] * (len(arguments) > 1)
            yield from [function.value] if isinstance(function, ast.Attribute) else []
        case ast.Attribute(value, name, ast.Load()):
            yield from [changed(node, attr=METHODS[name])] if name in METHODS else [value]
        case ast.Subscript(value, _, ast.Load()):
            yield value
        case ast.Slice():
            yield from (changed(node, **{x: None}) for x, part in ast.iter_fields(node) if part)
    if isinstance(node, ast.Assign | ast.AugAssign | ast.Expr | ast.If | ast.For):
        yield ast.Pass()


def places(node, names=()):
    """Each `(parent, field, index, names)` of the code below `node`, less its annotations."""
    if isinstance(node, ast.FunctionDef):
        stored = [x.id for x in ast.walk(node) if type(x) is ast.Name and type(x.ctx) is ast.Store]
        names = list(dict.fromkeys([*names, *(x.arg for x in node.args.args), *stored]))
    for field, value in ast.iter_fields(node):
        for index, child in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if isinstance(child, ast.AST) and field not in ("annotation", "returns", "bases"):
                yield node, field, index, names
                yield from places(child, names)


def mutants(source):
    """The text of each program that differs from `source` in one place."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    texts = []
    for parent, field, index, names in list(places(tree)):
        holder, key = (vars(parent), field) if index is None else (getattr(parent, field), index)
        original = holder[key]
        for holder[key] in variants(original, names):
            texts.append(ast.unparse(ast.fix_missing_locations(tree)))
        holder[key] = original
    return [text for text in dict.fromkeys(texts) if text != ast.unparse(tree)]


# Each `use_...` gives the results of an answer on one random input.


def sizes(rng, count, most=4):
    return tuple(rng.integers(1, most + 1, count).tolist())


def values(rng, *shape, dtype="float64"):
    """Of any size from 0.001 to 1,000."""
    return (10 ** rng.uniform(-3, 3) * rng.normal(size=shape)).astype(dtype)


def with_gradients(rng, function, *arrays, constants=()):
    leaves = [Tensor(array, requires_grad=True) for array in arrays]
    y = function(*leaves, *constants)
    return [y, *minidl.grad((y * rng.normal(size=y.shape)).sum(), leaves)]


def random_window(rng, make=windows.sliding):
    padding = rng.integers(0, 2, (2, 2)).tolist()
    size, kernel = rng.integers(7, 11, 2).tolist(), rng.integers(2, 5, 2).tolist()
    return make("test", size, kernel, sizes(rng, 2), padding, sizes(rng, 2, 2))


def images(rng, *shape):
    return values(rng, *sizes(rng, 2), *shape, dtype=rng.choice(["float32", "float64"]))


def use_descend(descend, rng):
    w, batches = values(rng, 5), values(rng, rng.integers(1, 6), 5)
    return [descend(w, lambda w, batch: np.sin(w) * batch, list(batches), rng.random()), w]


def use_softsign(op, rng):
    return with_gradients(rng, op(), values(rng, *sizes(rng, 3)))


def use_scale(op, rng):
    shape = sizes(rng, 4)
    x, gain = (np.where(rng.random(4) < 0.4, 1, shape)[rng.integers(4) :] for _ in range(2))
    x, gain = Tensor(values(rng, *x)), Tensor(values(rng, *gain))
    y = op()(x, gain)
    return [y, *op().backward(Tensor(values(rng, *y.shape)), x, gain)]


def use_im2col(backend, rng):
    window = random_window(rng)
    return [backend().im2col(images(rng, *window.input_size), window, rng.normal())]


def use_receptive_field(receptive_field, rng):
    return [receptive_field([sizes(rng, 2, 7) for _ in range(rng.integers(1, 7))])]


def use_col2im(backend, rng):
    window = random_window(rng)
    return [backend().col2im(images(rng, window.cells, *window.output_size), window)]


def use_max_pool(backend, rng):
    window = random_window(rng, windows.pooling)
    y, winners = backend().max_pool(images(rng, *window.input_size).round(), window)
    grad = values(rng, *y.shape, dtype=y.dtype)
    return [y, winners.astype(int), backend().max_pool_grad(grad, winners, window)]


def use_backpropagate(backpropagate, rng):
    graph = [Value(), Value()]
    for _ in range(8):
        inputs = [graph[-1], *rng.choice(graph, rng.integers(3))] if graph[2:] else graph[:]
        factors = [rng.choice([None, rng.normal()]) for _ in inputs]
        graph.append(Value(inputs, lambda g, ks=factors: [g if k is None else k * g for k in ks]))
    grads = backpropagate(graph[-1], values(rng, 3))
    return [grads[leaf] for leaf in graph[:2]]


def use_matmul(op, rng):
    rows, inner, columns = sizes(rng, 3)
    return with_gradients(rng, op(), values(rng, rows, inner), values(rng, inner, columns))


def use_cross_entropy(op, rng):
    batch, classes = sizes(rng, 2, 6)
    logits = values(rng, batch, classes + 1) + values(rng, batch, 1)
    one_hot = np.eye(classes + 1)[rng.integers(classes + 1, size=batch)]
    return with_gradients(rng, op(), logits, constants=[one_hot])


def use_kaiming(kaiming_std, rng):
    return [kaiming_std(sizes(rng, rng.integers(2, 6), 9))]


def use_batch_norm(op, rng):
    return with_gradients(rng, op(), values(rng, 5, *sizes(rng, 3)))


def use_adam(optimizer_class, rng):
    weights = [nn.Parameter(minidl.zeros(shape, dtype="float64")) for shape in [(3,), (2, 3)]]
    settings = {"lr": rng.random(), "betas": tuple(rng.random(2)), "eps": 10 ** rng.uniform(-8, 0)}
    optimizer = optimizer_class(weights, **settings)
    for _ in range(6):
        for weight in weights:
            weight.grad = Tensor(values(rng, *weight.shape))
        optimizer.step()
    return weights


def use_dropout(dropout, rng):
    constants = rng.random(), rng.random() < 0.7, rng
    return with_gradients(rng, dropout, values(rng, 6, 7), constants=constants)


def use_shift(shift, rng):
    x = images(rng, *rng.integers(5, 9, 2))
    return [shift(x, rng.integers(-4, 5, (len(x), 2))), x]


def use_residual(residual, rng):
    w = values(rng, 2, 4, 4)
    layers = [lambda x: x @ w[0] + 1, lambda x: x @ w[1] - 1]
    return with_gradients(rng, residual, values(rng, 3, 4), constants=layers)


def use_network(network, rng):
    shapes = [(3, 2, 3, 3), (3,), (4, 3, 2, 2), (4,), (5, 4 * 2 * 3), (5,)]
    model = network([rng.normal(0, 0.3, shape) for shape in shapes], rng.uniform(0.01, 0.1))
    x, labels = values(rng, 4, 2, 12, 16), rng.integers(5, size=4)
    results = [model.logits(x), *model.gradients(x, labels)]
    for _ in range(3):
        model.step(rng.normal(size=x.shape), labels)
    return [*results, *model.weights]


def use_blocked_conv(backend, rng):
    kernels, window = backend(), random_window(rng)
    kernels.block, x = rng.integers(1, 4), abs(images(rng, *window.input_size))
    weight = abs(values(rng, 3, x.shape[1], *window.kernel_size, dtype=x.dtype))
    bias = abs(values(rng, 3, dtype=x.dtype)) if rng.random() < 0.7 else None
    return [kernels.conv(x, weight, bias, window, 1)]


def use_fold(fold, rng):
    weight = values(rng, *sizes(rng, 4))
    bias, mean, var, gamma, beta = (values(rng, len(weight)) for _ in range(5))
    return fold(weight, bias, mean, var**2, gamma, beta)


def results_of(name, answer, seed):
    with guarded(), np.errstate(all="ignore"):
        results = globals()[f"use_{name}"](answer, np.random.default_rng(seed))
    return [np.array(x.data if isinstance(x, Tensor) else x) for x in results]


def is_same(name, answer, expected):
    """Whether it gives the `expected` results, which are listed by seed, to within 0.1%."""
    try:
        return all(
            (a.shape, a.dtype) == (b.shape, b.dtype)
            and np.allclose(a, b, rtol=1e-3, atol=1e-6 * abs(b).max() + 1e-8)
            for seed, right in enumerate(expected)
            for a, b in zip(results_of(name, answer, seed), right, strict=True)
        )
    except (Exception, Stopped):
        return False


def is_caught(name, answer):
    """To save time no input is shrunk, and the checks first get only a few of their inputs."""
    checks, forbidden = BY_NAME[name].checks, BY_NAME[name].forbidden
    for steps, tries in [(0, 10), (exercise.EXHAUSTIVE_STEPS, exercise.RANDOM_TRIES)]:
        effort = {"EXHAUSTIVE_STEPS": steps, "RANDOM_TRIES": tries, "_simpler": lambda _: []}
        with mock.patch.multiple(exercise, **effort):
            try:
                if any(smallest_fault(check, answer, forbidden) for check in checks):
                    return True
            except Stopped:
                return True
    return False


def answer_of(name, source):
    """None if the program cannot even define it."""
    names = {"__name__": __name__}
    try:
        exec(compile(source, "mutant.py", "exec"), names)
    except Exception:
        return None
    return names.get(BY_NAME[name].answer_name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EXERCISES)
def test_every_mutant_that_changes_the_result_is_caught(name, course):
    # What np.empty holds is chance, and would make a mutant that leaves it unfilled right at times.
    source = (course / "solutions" / f"{name}.py").read_text("utf-8").replace("empty(", "zeros(")
    texts = mutants(source)
    if not os.environ.get("MINIDL_ALL_MUTANTS"):
        texts = random.Random(0).sample(texts, FEW)
    with minidl.use_backend("plain"):
        expected = [results_of(name, answer_of(name, source), seed) for seed in range(12)]
        assert is_same(name, answer_of(name, source), expected)
        answers = {text: answer for text in texts if (answer := answer_of(name, text))}
        wrong = [text for text in answers if not is_same(name, answers[text], expected)]
        missed = [text for text in wrong if not is_caught(name, answers[text])]
    print(f"{name}: {len(wrong)} of {len(texts)} mutants change the result")
    right = ast.unparse(ast.parse(source)).splitlines()
    assert wrong and [[x for x in text.splitlines() if x not in right] for text in missed] == []
