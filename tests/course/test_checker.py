"""The checker on typical wrong answers. Each must be caught, on an input that is small."""

import runpy
import sys
from pathlib import Path

import pytest

import minidl
from minidl.course import answers, checking, exercise

ONE_PIXEL = "input_size=(1, 1), kernel_size=(1, 1), output_size=(1, 1)\n"
PIXEL_LOOPS = """x = np.zeros((*cols.shape[:2], H, W), cols.dtype)
        for i, j, r, s in np.ndindex(kH, kW, oH, oW):
            row, column = r * sH + i * dH - top, s * sW + j * dW - left
            if row < H and column < W:
                x[:, :, row, column] += cols[:, :, i * kW + j, r, s]
        return x
        padded: Array ="""
MASK_OF_MAXIMA = [
    *("cols.argmax(axis=2)", "cols == cols.max(axis=2, keepdims=True)"),
    *("winners == offset", "winners[:, :, offset]"),
]

# The exercise, the edits that spoil its solution, and what the report must then hold.
WRONG = {
    "forgets the incoming gradient": (
        "softsign",
        ["grad / (1", "1 / (1"],
        ["Right: forward", "Wrong: backward", "[3.]", "[0.625]", "[0.0625]", "derivative alone"],
    ),
    "forgets negative numbers": ("softsign", ["abs(x)) ** 2", "x) ** 2"], ["(1,) [-3.]"]),
    "divides by zero at zero": (
        "softsign",
        ["grad / (1 + abs(x)) ** 2", "grad * (self.forward(x) / x) ** 2"],
        ["(1,) [0.]", "[nan]"],
    ),
    "returns an array from backward": (
        "softsign",
        ["grad / (1 + abs(x))", "grad.data / (1 + abs(x.data))"],
        ["ndarray, not a Tensor"],
    ),
    "divides its input in place": (
        "softsign",
        ["return x / (1 + abs(x))", "x /= 1 + abs(x); return x"],
        ["changed its input x", "[3.]", "[0.75]"],
    ),
    "leaves the sum to the tape": (
        "scale",
        ["sum_to(grad * x, gain.shape)", "grad * x"],
        ["gradient for gain", "shape is wrong", "expected float32 ()"],
    ),
    "sums missing axes only": (
        "scale",
        ["if length == 1", "if axis < grad.ndim - len(shape)"],
        ["x float32 (2,)", "gain float32 (1,)", "sum_to", "ValueError"],
    ),
    "averages": ("scale", ["grad.sum(", "grad.mean("], ["x float32 (2,)", "53.", "26.5"]),
    "thinks x is never repeated": (
        "scale",
        ["sum_to(grad * gain, x.shape)", "grad * gain"],
        ["Wrong: the gradient for x", "x float32 ()"],
    ),
    "returns one gradient": (
        "scale",
        [", sum_to(grad * x, gain.shape)", ""],
        ["one gradient for each of: x, gain"],
    ),
    "ignores the stride": (
        "im2col",
        ["window.stride,", "(1, 1),"],
        ["input_size=(1, 3)", "stride=(1, 2) pad_value", "[[[[[1. 3.]]]]]", "[[[[[1. 2.]]]]]"],
    ),
    "ignores the dilation": (
        "im2col",
        ["window.dilation\n", "(1, 1)\n"],
        ["input_size=(1, 3)", "output_size=(1, 1) dilation=(1, 2) pad_value"],
    ),
    "ignores the padding": (
        "im2col",
        ["*window.padding]", "(0, 0), (0, 0)]"],
        ["input_size=(1, 1)", "padding=((0, 0), (1, 0))"],
    ),
    "ignores pad_value": ("im2col", ["=pad_value)", "=0)"], ["input_size=(1, 1)", "pad_value -1"]),
    "swaps the strides": ("im2col", ["(sH, sW), (", "(sW, sH), ("], ["stride=(1, 2)"]),
    "counts elements by column": (
        "im2col",
        ["cols[:, :, i * kW + j]", "cols[:, :, j * kH + i]"],
        ["input_size=(2, 2), kernel_size=(2, 2)", "value at [0, 0, 1, 0, 0]"],
    ),
    "makes float64": ("im2col", [", x.dtype)", ")"], [ONE_PIXEL, "actual float64"]),
    "makes float32": ("im2col", [", x.dtype)", ", np.float32)"], [ONE_PIXEL, "x float64"]),
    "copies the first image only": (
        "im2col",
        ["seen[:, :, :oH", "seen[:1, :, :oH"],
        ["x float32 (2, 1, 1, 1)"],
    ),
    "assumes row-major memory": (
        "im2col",
        ["np.pad(x,", "np.pad(x.ravel('K').reshape(x.shape),"],
        ["not row-major in memory"],
    ),
    "forgets to return": ("im2col", ["return cols", "cols"], [ONE_PIXEL, "returned None"]),
    "overwrites": ("col2im", ["+= cols", "= cols"], ["input_size=(1, 3)", "[[[[1. 5. 4.]]]]"]),
    "forgets to crop": ("col2im", ["[:, :, top : top + H, left : left + W]", ""], ["padding="]),
    "lets negative indices wrap": (
        "col2im",
        ["padded: Array =", PIXEL_LOOPS],
        ["input_size=(1, 1)", "padding=((0, 0), (1, 0))", "[[[[2.]]]]", "[[[[3.]]]]"],
    ),
    "lets every tie win": (
        "max_pool",
        MASK_OF_MAXIMA,
        ["Right: the maxima", "[[[[1. 1.]]]]", "[[[[10. 0.]]]]", "[[[[10. 10.]]]]"],
    ),
    "lets the last tie win": (
        "max_pool",
        ["cols.argmax(axis=2)", "window.cells - 1 - cols[:, :, ::-1].argmax(axis=2)"],
        ["[[[[1. 1.]]]]", "[[[[ 0. 10.]]]]"],
    ),
    "pads a maximum with zero": (
        "max_pool",
        ["-np.inf", "0"],
        ["Wrong: the maxima", "x float32 (1, 1, 1, 1) [[[[-1.]]]]", "[[[[0.]]]]"],
    ),
    "returns no winners": ("max_pool", [", cols.argmax(axis=2)", ""], ["(maxima, argmax)"]),
    "numbers the winners from one": (
        "max_pool",
        ["argmax(axis=2)", "argmax(axis=2) + 1", "== offset,", "== offset + 1,"],
        ["Wrong: the argmax indices", ONE_PIXEL],
    ),
    "leaves the filters channels-first": (
        "blocked_conv",
        ["transpose(2, 3, 1, 0)", "transpose(1, 2, 3, 0)"],
        ["x float32 (1, 2, 1, 2)", "value at [0, 0, 0, 0]"],
    ),
    "forgets the short last block": (
        "blocked_conv",
        ["buffer[: len(some)]", "buffer"],
        ["x float32 (1, 1, 1, 1)", "block 2"],
    ),
    "forgets the bias": ("blocked_conv", ["product += bias", "pass"], ["[[[[110.]]]]"]),
    "is not blocked": (
        "blocked_conv",
        ["self.block", "len(x)"],
        ["Right: conv", "x float32 (2, 1, 1, 1)", "so 2 here"],
    ),
    "is not channels-last": (
        "blocked_conv",
        ["transpose(0, 3, 1, 2)", "transpose(0, 3, 1, 2).copy()"],
        ["Right: conv", "weight float32 (2, 1, 1, 1)", "not channels-last"],
    ),
    "has the wrong sign": ("softsign", ["return grad /", "return -grad /"], ["sign is wrong"]),
    "borrows the answer": (
        "im2col",
        ["return cols", "return super().im2col(x, window, pad_value)"],
        ["calls minidl's own Kernels.im2col", "return super()"],
    ),
    "overwrites a gradient": ("backpropagate", ["grads.get(source, 0) + ", ""], ["2 * x + 3 * x"]),
    "goes in the order of discovery": (
        "backpropagate",
        [
            "            order.append(value)\n",
            "",
            "seen.add(value)",
            "seen.add(value); order.insert(0, value)",
        ],
        ["Wrong: the gradient for x", "t2 ="],
    ),
    "walks every path": (
        "backpropagate",
        [
            *("    visit(loss)\n", "    order = [(loss, grad)]\n"),
            *("value in reversed(order)", "value, grad in order"),
            *("vjp(grads[value])", "vjp(grad)"),
            *("+ contribution\n", "+ contribution; order.append((source, contribution))\n"),
        ],
        ["Right: the gradient for x", "vjp ran twice"],
    ),
    "transposes a gradient": ("matmul", ["x.T @ grad", "grad.T @ x"], ["in another order"]),
    "overflows": (
        "cross_entropy",
        ["shifted = logits - ", "shifted = logits + 0 * "],
        ["right on small logits"],
    ),
    "forgets the mean": (
        "cross_entropy",
        ["one_hot) / len(logits), None", "one_hot), None"],
        ["logits float64 (2, 2)", "factor of 0.5"],
    ),
    "counts the outputs": ("kaiming", ["shape[1:]", "shape[:1]"], ["shape (3, 8)"]),
    "takes the variance for a constant": ("batch_norm", [" - y * along_y", ""], ["gradient for x"]),
    "keeps no moment": ("adam", ["m[...] =", "m ="], ["grads float64 (2, 1, 1)"]),
    "forgets the mean's shift": ("fold", ["(bias - mean)", "bias"], ["Wrong: the bias"]),
}

SOFTMAX = "shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))"
ADDS = "grads[source] = grads.get(source, 0) + contribution"
ADDS_IN_PLACE = """if source in grads:
                grads[source] += contribution
            else:
                grads[source] = contribution"""
BREADTH_FIRST = """order.append(loss)
    for value in order:
        order += [x for x in dict.fromkeys(value.inputs) if x not in order]
    order.reverse()"""
INDEX_ARRAYS = """i, j, r, s = np.indices((kH, kW, oH, oW)).reshape(4, -1)
        padded[:, :, r * sH + i * dH, s * sW + j * dW] += cols.reshape(*cols.shape[:2], -1)
        for i, j in []:"""
AVERAGES = """overlaps = np.zeros_like(padded)
        for i, j in np.ndindex(kH, kW):
            overlaps[:, :, i * dH :: sH, j * dW :: sW][:, :, :oH, :oW] += 1
        padded /= np.maximum(overlaps, 1)
        return padded"""
SLICES = "shifted[n, :, down:, right:] = images[n, :, :-down, :-right]"
LOST = "Is a term lost"

# More of what the chapters warn against: the exercise, an edit or two, and words of the report.
WARNINGS = [
    ("descend", "w - lr", "w + lr", "against the gradient"),
    ("descend", "lr * ", "", "against the gradient"),
    (
        "descend",
        "for b",
        "w0 = w\n    for b",
        "gradient(w, batch)\n",
        "gradient(w0, batch)\n",
        "first step is right",
    ),
    (
        "scale",
        "sum_to(grad * x, gain.shape)",
        "sum_to(grad, gain.shape) * sum_to(x, gain.shape)",
        "for gain",
    ),
    (
        "scale",
        "if length == 1",
        "if length == 1 and axis >= grad.ndim - len(shape)",
        "gain float32 ()",
    ),
    ("scale", ".reshape(shape)", "", "a keepdims or a sum missing?"),
    (
        "scale",
        "grad.sum(repeated).reshape(shape)",
        "minidl.core.engine.unbroadcast(grad, shape)",
        "minidl's own",
    ),
    ("im2col", "=pad_value)", "=0)", "right while pad_value is 0"),
    (
        "im2col",
        "*window.padding]",
        "*[(a, a) for a, _ in window.padding]]",
        "padding=((0, 0), (0, 1))",
    ),
    (
        "im2col",
        "window.stride, window.dilation",
        "window.dilation, window.stride",
        "input_size=(1, 3)",
    ),
    ("im2col", "return cols", "return cols[:, :, ::-1]", "in other places"),
    ("im2col", "=pad_value)", "=0)\n        padded[padded == 0] = pad_value", "pad_value -1"),
    ("receptive_field", "(kernel - 1) * jump", "(kernel - 1) * jump * stride", "layers [(2, 2)]"),
    ("receptive_field", "jump *= stride", "jump += stride", "product of the strides"),
    ("receptive_field", "jump *= stride", "jump += stride - 1", "layers [(1, 2), (1, 2), (2, 1)]"),
    ("receptive_field", "jump *= stride", "jump = stride", "product of the strides before it"),
    ("receptive_field", "(kernel - 1)", "kernel", "layers [(1, 1)]"),
    ("col2im", "for i, j in np.ndindex(kH, kW):", INDEX_ARRAYS, LOST),
    ("col2im", "return padded", AVERAGES, "values add"),
    ("col2im", "top : top + H", "top:-bottom", "actual float32 (1, 1, 0, 1)"),
    ("max_pool", "col2im(cols, window)\n", "col2im(cols.swapaxes(2, 3), window)\n", "col2im got"),
    ("max_pool", "-np.inf", "-1e9", "Only -np.inf"),
    (
        "max_pool",
        "return self.col2im(cols, window)",
        "return np.minimum(self.col2im(cols, window), grad.max())",
        "gets their sum",
    ),
    ("backpropagate", ADDS, ADDS_IN_PLACE, "With += you change an array"),
    ("backpropagate", "{loss: grad}", "{loss: 1.0}", "right while grad is 1"),
    ("backpropagate", "visit(loss)", BREADTH_FIRST, "only then passes its gradient on"),
    ("matmul", "grad @ w.T", "grad @ w", "Wrong: the gradient for x"),
    ("cross_entropy", "logits.max(axis=1, keepdims=True)\n", "logits.max()\n", "its own maximum"),
    ("cross_entropy", "logits.max(axis=1, keepdims=True))", "logits.max())", "its own maximum"),
    ("cross_entropy", "(logits - logits.max(axis=1, keepdims=True))", "logits", "on small logits"),
    ("cross_entropy", SOFTMAX, f"np.log(np.exp({SOFTMAX}))", "can then still be 0"),
    ("cross_entropy", SOFTMAX, f"np.log(np.exp({SOFTMAX}) + 1e-12)", "can then still be 0"),
    ("cross_entropy", ".sum() / len(logits)", ".sum()", "logits float64 (2, 2)"),
    ("cross_entropy", "grad * (p", "(p", "derivative alone"),
    ("kaiming", "math.sqrt(2 / fan_in)", "2 / fan_in", "the square of the right value"),
    ("kaiming", "math.prod(shape[1:])", "shape[1]", "right for a dense layer"),
    ("kaiming", "2 / fan_in", "1 / fan_in", "The variance is 2 / fan_in"),
    ("batch_norm", " + EPS) ** 0.5", ") ** 0.5", "Wrong: forward"),
    ("batch_norm", " + EPS) ** 0.5", ").__pow__(0.5).__add__(EPS)", "under the root?"),
    ("batch_norm", " + EPS).sqrt()", ").sqrt() + EPS", "under the root?"),
    (
        "batch_norm",
        "keepdims=True) + EPS) **",
        "keepdims=True, ddof=1) + EPS) **",
        "factor of 1.225",
    ),
    ("batch_norm", "(0, 2, 3)", "0", "x float64 (3, 1, 2, 1)"),
    ("batch_norm", " - grad.mean(AXES, keepdims=True)", "", "each adds a term"),
    ("adam", "m / (1 - beta1**t)", "m", "divided by 1 - beta**t"),
    ("adam", "v / (1 - beta2**t)", "v", "divided by 1 - beta**t"),
    ("adam", "param.data -= g", "m[...] = m_hat\n        param.data -= g", "uncorrected"),
    ("adam", 'v_hat**0.5 + group["eps"])', 'v_hat + group["eps"]) ** 0.5', "after the root"),
    (
        "adam",
        'self.buffer(param, "m")',
        'vars(self).setdefault("m", 0 * grad)',
        "One parameter alone",
    ),
    ("dropout", " / (1 - p)", "", "actual float64 () 1."),
    ("dropout", "/ (1 - p)", "/ p", "actual float64 () 4."),
    ("dropout", ">= p", "< p", "dropped 75% of the elements, and not 25%"),
    ("dropout", "not training", "False", "Wrong: evaluation"),
    ("dropout", "    is_kept = rng", "    is_kept = np.random.default_rng(1)", "two calls are not"),
    ("dropout", "random(x.shape) >=", "random(x.shape[-1]) >=", "Wrong: training"),
    ("dropout", "x * is_kept /", "Tensor(x.data) * is_kept /", "the same mask"),
    (
        "dropout",
        "x * is_kept / (1 - p)",
        "__import__('minidl').nn.functional.dropout(x, p)",
        "minidl's own",
    ),
    (
        "shift",
        "padded[n, :, top : top + H, left : left + W]",
        "np.roll(images[n], (down, right), (1, 2))",
        "What comes in is 0",
    ),
    ("shift", "enumerate(moves)", "enumerate([moves[0]] * len(moves))", "One image alone"),
    ("shift", "np.zeros_like(images)", "images", "It changed its input images"),
    ("shift", "shifted[n] =", SLICES + "  #", "moves int64 (1, 2) [[0 0]]"),
    ("shift", "H - down", "H + down", "i + down"),
    ("residual", "x + branch", "branch", "Wrong: forward"),
    ("residual", "x + branch", "x.detach() + branch", "along the skip"),
    (
        "residual",
        "return F.relu(x + branch)",
        "x += branch\n    return F.relu(x)",
        "changed its input x",
    ),
    ("residual", "F.relu(x + branch)", "x + F.relu(branch)", "ReLU comes after the addition"),
    ("residual", "x + branch", "x + F.relu(branch)", "ReLU comes after the addition"),
    ("network", ":oW] += cols", ":oW] = cols", "Wrong: col2im, tried alone"),
    ("network", ":oW] += cols", ":oW] = cols", "Value", "Node", "[[[[1."),
    ("network", "np.stack(seen,", "np.stack(seen[::-1],", "Wrong: im2col, tried alone"),
    (
        "network",
        "grad.sum(axis=(0, 2))",
        "grad.sum(axis=0)",
        "conv, tried alone: the gradient for bias",
    ),
    (
        "network",
        ".reshape(x.data.shape), grad.T",
        ", grad.T",
        "dense, tried alone: the gradient for x",
    ),
    (
        "network",
        "cols.argmax(axis=2, keepdims=True) == np.arange(4)[:, None, None]",
        "cols == cols.max(axis=2, keepdims=True)",
        "max_pool, tried alone",
    ),
    (
        "network",
        "logits.data - logits.data.max(axis=1, keepdims=True)",
        "logits.data",
        "cross_entropy, tried alone",
    ),
    ("network", "weight -= self.lr", "weight = weight - self.lr", "changes in place"),
    ("network", "        self.t += 1\n", "", "Wrong: the weights after Adam"),
    ("network", "self.t += 1", "self.t += len(self.weights)", "as t does"),
    (
        "cross_entropy",
        "powers / powers.sum(",
        "minidl.nn.functional.softmax(logits, 1)  #",
        "minidl's own",
    ),
    ("fold", "(var + EPS)", "var", "under the root?"),
    ("fold", "(var + EPS) ** 0.5", "(var**0.5 + EPS)", "under the root?"),
    ("fold", "(bias - mean) * factor", "bias - mean * factor", "Wrong: the bias"),
    ("fold", "factor[:, None, None, None]", "factor", "weight float64 (2, 1, 1, 1)"),
    (
        "kaiming",
        "fan_in = math",
        "assert max(shape) < 100\n    fan_in = math",
        "Wrong: a step of training",
    ),
]
WRONG |= {f"{x[0]}: {x[2][:40]!r} ({i})": (x[0], x[1:-1], x[-1:]) for i, x in enumerate(WARNINGS)}

SAVES_RESULT = [
    *("    def forward", '    saves = "result"\n\n    def forward'),
    *("/ (1 + abs(x)) ** 2", "* (1 - abs(x)) ** 2"),
]
# Other ways to be right.
RIGHT = [
    (
        "descend",
        "    for batch in batches:\n        w = w -",
        "    w = w.copy()\n    for batch in list(batches):\n        w -=",
    ),
    ("softsign", "abs(x)) ** 2", "__import__('numpy').abs(x)) ** 2"),
    ("softsign", "abs(x)) ** 2", "abs(x.data)) ** 2"),
    (
        "softsign",
        "grad / (1 + abs(x)) ** 2",
        "grad * (1 / (1 + abs(x)) - abs(x) / (1 + abs(x)) ** 2)",
    ),
    ("softsign", *SAVES_RESULT),
    ("receptive_field", "return side", "return float(side)"),
    (
        "col2im",
        "for i, j in np.ndindex(kH, kW):",
        INDEX_ARRAYS,
        *("padded[:, :, r *", "np.add.at(padded, (..., r *"),
        *("dW] += cols.reshape(*cols.shape[:2], -1)", "dW), cols.reshape(*cols.shape[:2], -1))"),
    ),
    (
        "backpropagate",
        ADDS,
        "grads.setdefault(source, 0 * contribution)\n            grads[source] += contribution",
    ),
    (
        "cross_entropy",
        "-(one_hot * log_p).sum() / len(logits)",
        "float(np.mean(np.logaddexp.reduce(logits, 1) - logits[one_hot == 1]))",
    ),
    ("kaiming", "math.sqrt(2 / fan_in)", "__import__('numpy').array(2 / fan_in, 'float32') ** 0.5"),
    (
        "batch_norm",
        "x.var(AXES, keepdims=True)",
        "(x * x).mean(AXES, keepdims=True) - x.mean(AXES, keepdims=True) ** 2",
    ),
    ("dropout", "rng.random(x.shape) >= p", "rng.binomial(1, 1 - p, x.shape).astype('float32')"),
    ("dropout", "x * is_kept / (1 - p)", "__import__('minidl').where(is_kept, x / (1 - p), 0)"),
    ("residual", "return F.relu(x + branch)", "branch += x\n    return F.relu(branch)"),
    ("fold", "return weight *", "return [weight *", "factor + beta", "factor + beta]"),
    pytest.param(
        (
            "network",
            "im2col",
            "unfold",
            "relu(max_pool(conv(x, weights[index], weights[index + 1])))",
            "max_pool(relu(conv(x, *weights[index : index + 2])))",
        ),
        marks=pytest.mark.slow,
    ),
]


def squeezed(text):
    return " ".join(text.split())


@pytest.mark.parametrize(("name", "edits", "expected"), WRONG.values(), ids=WRONG)
def test_a_wrong_answer_is_shown_on_a_small_input(name, edits, expected, run, edited, monkeypatch):
    monkeypatch.setattr(exercise, "RANDOM_TRIES", 25)  # the first of the usual ones, to save time
    status, output = run(name, edited(name, *edits))
    assert status == 1
    assert "Training" not in output
    for words in expected:
        assert squeezed(words) in squeezed(output), output


@pytest.mark.parametrize("row", RIGHT, ids=lambda row: row[0])
def test_any_right_answer_passes(row, run, edited):
    status, output = run(row[0], edited(*row), "--no-train")
    assert status == 0, output


@pytest.mark.parametrize(
    "row",
    [
        ("im2col", "=pad_value)", "=0)"),
        ("im2col", "window.stride,", "(1, 1),"),
        ("col2im", "return padded", AVERAGES),
    ],
)
def test_no_term_is_said_to_be_lost_where_none_is(row, run, edited):
    status, output = run(row[0], edited(*row))
    assert status == 1 and LOST not in output


def test_the_course_shows_the_real_report(run, edited, course):
    _, output = run("col2im", edited("col2im", "+= cols", "= cols"))
    assert output in (course.parents[1] / "docs" / "course" / "README.md").read_text("utf-8")


def test_another_right_answer_passes(run, edited):
    loops = PIXEL_LOOPS.replace("row < H and column < W", "0 <= row < H and 0 <= column < W")
    path = edited("col2im", "padded: Array =", loops)
    assert run("col2im", path, "--no-train") == (0, "Right: col2im.\n")


@pytest.mark.parametrize(
    ("name", "old", "new", "error"),
    [
        ("im2col", "return cols", "return cols[5]", "IndexError"),
        ("softsign", "return x / (1 + abs(x))", "return x.reshape(7)", "ValueError"),
        ("softsign", "import minidl\n", "import minidl.absent\n", "ModuleNotFoundError"),
        ("im2col", "return cols", "return cols)", "SyntaxError"),
    ],
)
def test_an_exception_comes_with_the_learners_line(name, old, new, error, run, edited):
    path = edited(name, old, new)
    line = [text.strip() for text in path.read_text().splitlines()].index(new.strip()) + 1
    status, output = run(name, path)
    assert status == 1
    assert f"line {line}" in output
    assert new.strip() in output
    assert output.splitlines()[-1].startswith(error)
    assert "minidl/course" not in output.replace(str(path), "")


def test_a_half_done_exercise_says_which_half(run, edited):
    path = edited("softsign", "return grad / (1 + abs(x)) ** 2", "raise NotImplementedError")
    assert run("softsign", path)[1].startswith("Right: forward.\nNot started: backward.")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class MyBackend", "class Other", "must define `class MyBackend(minidl.Backend)`"),
        ("(minidl.Backend)", "", "must define `class MyBackend(minidl.Backend)`"),
        ("def im2col", "def im2cols", "has no method im2col of its own"),
    ],
)
def test_the_inherited_kernel_is_no_answer(old, new, message, run, edited):
    status, output = run("im2col", edited("im2col", old, new))
    assert status == 1
    assert message in output


def test_each_forbidden_function_is_one_of_ours():
    files = Path(minidl.__file__).parent.rglob("*.py")
    source = "".join(file.read_text("utf-8") for file in files if file.parent.name != "course")
    names = {name for each in checking.BY_NAME.values() for name in each.forbidden}
    assert {name for name in names if f"def {name}(" not in source} == {*exercise.ANYTHING}


@pytest.mark.parametrize(
    "call",
    [
        "minidl.Backend.col2im(self, cols, window)",
        "minidl.core.kernels.Kernels().col2im(cols, window)",
        "minidl.backend.reference.ReferenceBackend().col2im(cols, window)",
    ],
)
def test_no_backend_of_ours_may_do_the_work(call, run, edited):
    status, output = run("col2im", edited("col2im", "return padded", f"return {call}  #"))
    assert status == 1 and "This calls minidl's own" in output


@pytest.mark.parametrize(
    ("name", "today", "released"),
    [("backpropagate", "Value", "Node"), ("col2im", "minidl.core.window", "minidl.window")],
)
def test_an_answer_with_the_released_imports_passes(name, today, released, run, edited):
    assert run(name, edited(name, today, released), "--no-train")[0] == 0


def test_prints_and_breakpoints_fire_on_the_smallest_input_only(run, edited, monkeypatch):
    monkeypatch.setattr(sys, "breakpointhook", lambda: print("stopped"))
    path = edited("col2im", "+= cols", "= cols", "return p", "print(H, W); breakpoint(); return p")
    assert run("col2im", path)[1].startswith("Wrong: col2im.\n1 3\nstopped\nThe smallest")


def test_a_missing_file_is_a_usage_error(run, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("im2col", tmp_path / "absent.py")
    assert "absent.py is not a file" in capsys.readouterr().err


@pytest.mark.parametrize("place", ["return cols", "import minidl\n"])
def test_an_endless_loop_is_stopped(place, run, edited, monkeypatch):
    for module in (exercise, answers):
        monkeypatch.setattr(module, "SECONDS", 0.2)
    status, output = run("im2col", edited("im2col", place, "while True: pass\n"))
    assert status == 1 and "while True: pass" in output and "never end" in output


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("descend", "w = w - lr", "w -= lr", "It changed its input w"),
        ("descend", "in batches", "in list(batches)[:1]", "Wrong: the weights after"),
        ("network", "np.maximum(x.data, 0)", "x.data", "Wrong: the logits"),
        (
            "network",
            "grad.sum(axis=(0, 2))",
            "grad.mean(axis=(0, 2))",
            "conv, tried alone: the gradient for bias",
        ),
        ("network", ") / len(labels)])", ")])", "Wrong: cross_entropy, tried alone"),
        ("network", "self.t += 1", "self.t = 1", "Wrong: the weights after Adam"),
        ("network", "np.maximum(", "__import__('minidl').maximum(", "calls minidl's own"),
        ("network", "def step(", "def steps(", "has no method step of its own"),
    ],
)
def test_mistakes_in_the_first_and_the_last_exercise(
    name, old, new, message, run, edited, monkeypatch
):
    monkeypatch.setattr(exercise, "RANDOM_TRIES", 25)
    status, output = run(name, edited(name, old, new))
    assert status == 1 and message in output


def test_an_answer_may_be_a_class_or_a_function(course, capsys):
    for name, defined in [("im2col", "MyBackend"), ("kaiming", "kaiming_std")]:
        answer = runpy.run_path(str(course / "solutions" / f"{name}.py"))[defined]
        assert minidl.course.check(name, answer, train=False) is True
    assert minidl.course.check("im2col", minidl.Backend()) is False
    assert "must be `class MyBackend(minidl.Backend)`" in capsys.readouterr().out
    with pytest.raises(ValueError, match=r"exercises are descend, .*got 'im2cols'"):
        minidl.course.check("im2cols", answer)
