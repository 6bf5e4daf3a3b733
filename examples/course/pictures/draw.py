"""Draw the pictures of "Inside minidl". Every number in them is computed by minidl.

A picture that directly follows a block of code is what that code shows. The others are drawn here.
"""

import argparse
import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import learning
import minidl
import seven
from canvas import Canvas
from minidl.explain import Tape
from minidl.nn import functional as F

FOUR = ["blue", "orange", "green", "purple"]
TIMES = "\N{MULTIPLICATION SIGN}"


def tape() -> Canvas:
    x, w = minidl.tensor(3.0, requires_grad=True), minidl.tensor(4.0, requires_grad=True)
    with Tape(x=x, w=w) as records:
        t0 = w * x
        t1 = t0 + x
        t2 = t1**2
    steps = list(records.steps(t2))[::-1]
    c = Canvas(430, "Three records are written left to right, and backpropagated right to left")
    c.text(30, 32, "Forward: each op leaves a record", "blue", "bold left")
    c.text(830, 32, f"t2 = (w * x + x) ** 2, with x = {x:g} and w = {w:g}", style="right")
    c.text(830, 172, "Backward: from the last record to the first", "orange", "bold right")
    for index, (step, value) in enumerate(zip(steps, [t0, t1, t2], strict=True)):
        left = 30 + 285 * index
        c.box(left, 58, 230, 76, "blue")
        c.text(left + 115, 82, str(step.entry), style="bold")
        c.text(left + 115, 110, f"t{index} = {value:g}")
        c.box(left, 196, 230, 108, "orange")
        c.text(left + 115, 220, f"t{index} gets {step.grad:g}", style="bold")
        for line, sent in enumerate(step.shares):
            c.text(left + 115, 250 + 28 * line, f"sends {sent.grad:g} to {sent.to}")
        if index:
            c.arrow(left - 49, 96, left - 6, 96, "blue")
            c.arrow(left - 6, 250, left - 49, 250, "orange")
    to_x = [f"{sent.grad:g}" for step in steps for sent in step.shares if sent.to == "x"]
    c.box(30, 360, 140, 44, "green")
    c.text(100, 382, f"w.grad = {w.grad:g}", style="bold")
    c.box(195, 360, 235, 44, "green")
    c.text(312, 382, f"x.grad = {' + '.join(to_x)} = {x.grad:g}", style="bold")
    for start, end in [(100, 100), (225, 265), (400, 360)]:
        c.arrow(start, 310, end, 354, "orange")
    c.text(450, 382, "x was used twice, so its two gradients add up", "grey", "left")
    return c


def broadcasting() -> Canvas:
    x = minidl.tensor([[1, 2, 3], [4, 5, 6]], "float32", requires_grad=True)
    bias = minidl.tensor([10.0, 20, 30], requires_grad=True)
    y, grad = x + bias, minidl.tensor([[1, 0, 2], [3, 5, 7]], "float32")
    y.backward(grad)
    assert x.grad is not None and bias.grad is not None
    c, cell = Canvas(400, "A bias is repeated down the rows; its gradient is their sum"), (44, 40)
    c.text(30, 32, "Forward: the bias is used once in each row", "blue", "bold left")
    c.grid(110, 86, x, "x  (2, 3)", cell=cell)
    c.text(303, 126, "+", style="bold")
    repeated = bias.broadcast_to(2, 3)
    c.grid(364, 86, repeated, "bias  (3,)", lambda i, j: "grey" if i else FOUR[j], cell)
    c.text(430, 182, "repeated, not copied", "grey", "small")
    c.text(557, 126, "=", style="bold")
    c.grid(618, 86, y, "y  (2, 3)", lambda i, j: FOUR[j], cell)
    c.text(30, 232, "Backward: so its gradient is the sum over the rows", "orange", "bold left")
    c.grid(110, 286, x.grad, "x.grad  (2, 3)", cell=cell)
    c.grid(364, 286, bias.grad, "bias.grad  (3,)", lambda i, j: FOUR[j], cell)
    c.grid(618, 286, grad, "gradient of y  (2, 3)", lambda i, j: FOUR[j], cell)
    c.arrow(608, 306, 506, 306, "orange")
    c.text(559, 288, "sum(axis=0)", "orange", "small")
    c.arrow(608, 348, 252, 348, "orange")
    c.text(430, 366, "passed on as it is", "orange", "small")
    return c


def im2col() -> Canvas:
    x = minidl.tensor([[[[3, 1, 4, 1], [5, 9, 2, 6], [0, 3, 5, 8]]]], "float32")
    weight = minidl.tensor([[[[1, 1], [1, 1]]], [[[-1, 1], [-1, 1]]]], "float32")
    cols, y = F.im2col(x, 2)[0], F.conv(x, weight)[0]
    c = Canvas(436, "Each window becomes a column, and one matrix product applies every filter")

    def in_window(i: int, j: int) -> str:
        return "blue" if i < 2 and j < 2 else "orange" if i > 0 and j > 1 else "ink"

    def in_column(i: int, j: int) -> str:
        return {0: "blue", 5: "orange"}.get(j, "ink")

    c.text(30, 32, "1. Copy each window into a column", style="bold left")
    c.grid(70, 108, x[0, 0], "image", in_window)
    c.box(70, 108, 72, 72, "blue", filled=False)
    c.box(142, 144, 72, 72, "orange", filled=False)
    c.arrow(230, 162, 318, 162)
    c.text(272, 144, "im2col", "grey")
    c.grid(334, 90, cols, "columns  (4, 6)", in_column)
    c.box(334, 90, 36, 144, "blue", filled=False)
    c.box(514, 90, 36, 144, "orange", filled=False)
    c.text(570, 150, f"a row for each cell of the 2{TIMES}2 kernel,", "grey", "left small")
    c.text(570, 172, "a column for each window", "grey", "left small")
    c.text(30, 268, "2. Multiply", style="bold left")
    filters = weight.reshape(2, 4)
    c.grid(70, 316, filters, "filters  (2, 4)", lambda i, j: "green" if i else "ink")
    c.arrow(230, 352, 318, 352)
    c.arrow(442, 242, 442, 284)
    c.grid(334, 316, filters @ cols, "filters @ columns  (2, 6)", in_column)
    c.box(334, 352, 36, 36, "green", filled=False)
    terms = " + ".join(f"{a:g}·{b:g}" for a, b in zip(filters[1], cols[:, 0], strict=True))
    sum_text = f"{terms} = {y[1, 0, 0]:g}".replace("+ -", "- ").replace("-", "\N{MINUS SIGN}")
    c.text(352, 410, sum_text, "green")
    c.text(604, 268, "3. Reshape", style="bold left")
    c.arrow(560, 352, 596, 352)
    for index, left in enumerate([604, 726]):
        c.grid(left, 316, y[index], f"channel {index}", lambda i, j: in_column(0, 3 * i + j))
    return c


def col2im() -> Canvas:
    weight, grad = minidl.tensor([[1.0, 2, 3, 4]]), minidl.tensor([[1.0, 10, 100, 1000]])
    cols = weight.T @ grad
    c = Canvas(470, "Each column goes back to its window, and overlaps add")
    c.text(30, 32, "1. A gradient for every column", style="bold left")
    c.grid(110, 86, weight.T, "filters.T", cell=(48, 32))
    c.text(196, 150, "@", style="bold")
    c.grid(234, 134, grad, "gradient of the 4 outputs", lambda i, j: FOUR[j], (48, 32))
    c.text(466, 150, "=", style="bold")
    c.grid(506, 86, cols, "gradient of the columns", lambda i, j: FOUR[j], (48, 32))
    c.text(30, 258, "2. col2im: put each column back on its window, and add", style="bold left")
    for column, name in enumerate(FOUR):
        alone = F.col2im(cols.where(np.arange(4) == column, 0)[None], (3, 3), 2)[0, 0].numpy()
        left, names = 24 + 166 * column, np.where(alone, name, "grey")
        c.grid(left, 312, alone, f"column {column}", names.item, (46, 38))
        c.text(left + 152, 369, "+" if column < 3 else "=", style="bold")
    c.grid(688, 312, F.col2im(cols[None], (3, 3), 2)[0, 0], "gradient of the image", cell=(48, 38))
    c.box(736, 350, 48, 38, "ink", filled=False)
    c.text(832, 446, "the centre pixel lies in all four windows", "grey", "small right")
    return c


def pooling() -> Canvas:
    pixels = [[1, 5, 2, 0], [3, 4, 8, 6], [7, 7, 0, 1], [2, 7, 3, 9]]
    x = minidl.tensor([[pixels]], "float32", requires_grad=True)
    pooled, grad = F.max_pool(x, 2), minidl.tensor([[[[10, 20], [30, 40]]]], "float32")
    (x_grad,) = minidl.grad(pooled, [x], gradient=grad)
    small = pooled.detach()
    small.requires_grad = True
    large, large_grad = F.interpolate(small, scale_factor=2), minidl.arange(16.0).reshape(x.shape)
    (small_grad,) = minidl.grad(large, [small], gradient=large_grad)
    won = x_grad.numpy()[0, 0] != 0

    def of_window(i: int, j: int) -> str:
        return FOUR[i // 2 * 2 + j // 2]

    def of_output(i: int, j: int) -> str:
        return FOUR[i * 2 + j]

    c = Canvas(480, "Max pooling sends a gradient to the maximum; upsampling sums its copies")
    c.text(220, 32, "Max pooling", style="bold")
    c.grid(50, 82, x[0, 0], "x", of_window)
    for i, j in np.argwhere(won):
        c.box(50 + 36 * j, 82 + 36 * i, 36, 36, of_window(i, j), filled=False)
    c.grid(318, 118, pooled[0, 0], "y", of_output)
    c.grid(
        50,
        282,
        x_grad[0, 0],
        "gradient of x",
        lambda i, j: of_window(i, j) if won[i, j] else "grey",
    )
    c.grid(318, 318, grad[0, 0], "gradient of y", of_output)
    c.text(220, 452, "The maximum takes all: of three 7s, the first.", "grey", "small")
    c.rule(430, 24, 462)
    c.text(640, 32, "Nearest upsampling", style="bold")
    c.grid(470, 118, small[0, 0], "x", of_output)
    c.grid(666, 82, large[0, 0], "y", of_window)
    c.grid(470, 318, small_grad[0, 0], "gradient of x", of_output)
    c.grid(666, 282, large_grad[0, 0], "gradient of y", of_window)
    c.text(640, 452, "A value was copied four times, so four gradients add.", "grey", "small")
    for left in (206, 554):
        c.arrow(left, 154, left + 100, 154, "blue")
        c.text(left + 48, 136, "forward", "blue", "small")
        c.arrow(left + 100, 354, left, 354, "orange")
        c.text(left + 52, 336, "backward", "orange", "small")
    return c


def memory() -> Canvas:
    addresses = minidl.arange(27)
    first = F.im2col(addresses.reshape(1, 3, 3, 3), 2)[0].T.numpy()  # (windows, C*K)
    last = F.im2col(addresses.reshape(1, 3, 3, 3), 2, data_format="NHWC")[0].numpy()
    c = Canvas(540, "Where one window lies in memory, and all windows as a sum of two offsets")
    heading = f"A 3{TIMES}3 image with 3 channels in memory, and its first 2{TIMES}2 window"
    c.text(25, 32, heading, style="bold left")
    for channel, name in enumerate(FOUR[:3]):
        c.box(575 + 90 * channel, 64, 80, 24, name)
        c.text(615 + 90 * channel, 76, f"channel {channel}", style="small")
    layouts = [
        ("Channels first", 104, first[0], np.arange(27) // 9),
        ("Channels last", 194, last[0], np.arange(27) % 3),
    ]
    for title, top, window, channels in layouts:
        runs = np.split(window, np.flatnonzero(np.diff(window) != 1) + 1)
        c.text(25, top - 18, f"{title}: {len(runs)} runs of {len(runs[0])} values", style="left")
        c.grid(25, top, addresses, "", np.array(FOUR)[channels][None].item, (30, 36))
        for run in runs:
            c.box(25 + 30 * run[0], top, 30 * len(run), 36, "ink", filled=False)

    c.text(25, 280, "Channels last, every address in the im2col matrix is a sum", style="bold left")
    c.grid(
        250,
        330,
        last[0],
        "column_offset[k]: where a cell lies in its window",
        lambda i, j: FOUR[j % 3],
    )
    c.grid(200, 376, last[:, :1], colour=lambda i, j: "purple")
    for line, words in enumerate(["row_offset[i]:", "where window i starts"]):
        c.text(188, 436 + 24 * line, words, style="right")
    c.grid(250, 376, last)
    c.box(250 + 36 * 7, 448, 36, 36, "ink", filled=False)
    c.box(250 + 36 * 7, 330, 36, 36, "ink", filled=False)
    c.box(200, 448, 36, 36, "ink", filled=False)
    c.text(696, 466, f"{last[2, 7]:g} = {last[2, 0]:g} + {last[0, 7]:g}", style="left bold")
    return c


def shown_by(chapter: Path) -> Iterator[tuple[str, Any]]:
    """Run a chapter's code as a notebook would, and give each picture with its file's name."""
    text, names = chapter.read_text("utf-8"), {"__name__": "__main__"}
    for code, file in BLOCK.findall(text):
        statements = ast.parse(code).body
        shown = ast.Expression(statements.pop().value) if file else None
        exec(compile(ast.Module(statements, []), chapter.name, "exec"), names)
        if shown:
            yield file, eval(compile(shown, chapter.name, "eval"), names)


BLOCK = re.compile(r"^```python\n(.*?)^```(?:\n\n!\[[^]]*\]\((\w+\.svg)\))?", re.S | re.M)
# These are the same on every machine. Those of a trained network differ in their last digits.
DIAGRAMS = [tape, broadcasting, im2col, col2im, pooling, memory, seven.digit, seven.fields]
DIAGRAMS += [learning.descent, learning.activations, learning.order, learning.softmax]
DIAGRAMS += [learning.depth, learning.normalise, learning.valley, learning.skip]
DIAGRAMS += [learning.passes, learning.assembly]
COURSE = Path(__file__).resolve().parents[3] / "docs" / "course"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=COURSE)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    pictures = {f"{draw.__name__}.svg": draw() for draw in [*DIAGRAMS, seven.scores]}
    for chapter in sorted(COURSE.glob("[0-9]*.md")):
        pictures.update(shown_by(chapter))
    for name, picture in pictures.items():
        (folder / name).write_text(picture.svg(), "utf-8", newline="\n")
