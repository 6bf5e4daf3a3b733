"""The checker on typical wrong answers. Each must be caught, on an input that is small."""

import csv
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import minidl
from minidl.cli import main
from minidl.course import checking, exercise, marking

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


def squeezed(text):
    return " ".join(text.split())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "edits", "expected"), WRONG.values(), ids=WRONG)
def test_a_wrong_answer_is_shown_on_a_small_input(name, edits, expected, run, edited):
    status, output = run(name, edited(name, *edits))
    assert status == 1
    assert "Training" not in output
    for words in expected:
        assert squeezed(words) in squeezed(output), output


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
    monkeypatch.setattr(exercise, "SECONDS", 0.2)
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
def test_mistakes_in_the_first_and_the_last_exercise(name, old, new, message, run, edited):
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


def test_marking_a_folder(course, tmp_path):
    answers = {
        "=1+1/unpacked/kaiming.py": (course / "solutions" / "kaiming.py").read_text(),
        "=1+1/kaiming.py": "# Another file of this name",
        "Zoë/kaiming.py": "def kaiming_std(shape): return 1.0",
        "exits/kaiming.py": "import os; print('Right: all.', flush=True); os._exit(0)",
    }
    for name, text in answers.items():
        (path := tmp_path / "class" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    shutil.copytree(course / "solutions", tmp_path / "class" / "idle" / "solutions")
    out = tmp_path / "marks.csv"
    assert main(["mark", str(tmp_path / "class"), "--exercises", "kaiming", "--out", str(out)]) == 0
    header, *rows = csv.reader(out.read_text("utf-8-sig").splitlines())
    assert header == ["student", "kaiming", "total", "remarks"]
    assert [row[:2] for row in rows] == [
        ["'=1+1", "1"],
        ["Zoë", "0"],
        ["exits", "0"],
        ["idle", "0"],
    ]
    assert [rows[1][3], rows[3][3]] == [
        "kaiming: Wrong: the standard deviation",
        "kaiming: missing; matched no exercise: idle/solutions",
    ]


def test_marking_stops_an_answer_that_waits(tmp_path):
    (path := tmp_path / "answer.py").write_text("import time; time.sleep(600)")
    assert marking.mark("kaiming", path, 0.5) == "not done after 0.5 seconds"
