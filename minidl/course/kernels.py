"""The exercises in which the learner writes a kernel, which is compared with the reference's."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import minidl
from minidl.backend.reference import ReferenceBackend
from minidl.core import Array, Window, ceil_div
from minidl.core import window as windows
from minidl.course import exercise
from minidl.course.exercise import DTYPES, SIZES, Arguments, Check, Exercise, Impossible, Mistake

AXIS_CHOICES = {
    "windows": SIZES,
    "kernel": SIZES,
    "stride": SIZES,
    "dilation": (1, 2),
    "before": (0, 1, 2),
    "after": (0, 1),
    "spare": (0, 1),  # elements beyond the last window
}
CHOICES: dict[str, Any] = {
    **{f"{name} {axis}": values for axis in "WH" for name, values in AXIS_CHOICES.items()},
    "channels": SIZES,
    "batch": SIZES,
    "first": (1, -1),  # of the values, which count up
    "dtype": DTYPES,
    "order": ("C", "F"),  # in memory: a kernel must take any strides
}
POSITION = (
    "Along each axis, kernel offset k of window o lies on o * stride + k * dilation - before."
)


def window_of(settings: Arguments, make: Callable[..., Window] = windows.sliding) -> Window:
    """The windows that the settings describe, on an image that is just large enough for them."""
    pairs = np.array([[settings[f"{name} H"], settings[f"{name} W"]] for name in AXIS_CHOICES])
    count, kernel, stride, dilation, before, after, spare = pairs
    size = (count - 1) * stride + (kernel - 1) * dilation + 1 + spare - before - after
    padding = np.stack([before, after], axis=1)
    try:
        return make("check", *(x.tolist() for x in (size, kernel, stride, padding, dilation)))
    except ValueError as error:
        raise Impossible from error


def batch_of(settings: Arguments, *shape: int) -> Array:
    """A counting array of shape `(N, C, *shape)`."""
    shape = settings["batch"], settings["channels"], *shape
    batch = exercise.counting(shape, settings["dtype"], settings["first"])
    return batch.copy(order=settings["order"])


def kernel_exercise(methods: list[str], *checks: Check) -> Exercise:
    """A backend with its own `methods`, on which the whole network then runs."""
    name, base = "MyBackend", minidl.Backend
    return Exercise(name, checks, lambda answer: {"backend": answer()}, base, methods, methods)


# im2col and col2im


def im2col_input(**settings: Any) -> Arguments:
    window = window_of(settings)
    x = batch_of(settings, *window.input_size)
    return {"x": x, "window": window, "pad_value": settings["pad_value"]}


def col2im_input(**settings: Any) -> Arguments:
    window = window_of(settings)
    return {"cols": batch_of(settings, window.cells, *window.output_size), "window": window}


IM2COL = kernel_exercise(
    ["im2col"],
    Check(
        "im2col",
        f"{POSITION}\nOutside the image it holds pad_value. Cells count row by row.",
        {**CHOICES, "pad_value": (0, -1)},
        im2col_input,
        ReferenceBackend().im2col,
        lambda backend, x, window, pad_value: backend().im2col(x, window, pad_value),
        hints={"pad_value": "It is right while pad_value is 0. Does the padding get that value?"},
    ),
)
COL2IM = kernel_exercise(
    ["col2im"],
    Check(
        "col2im",
        f"{POSITION}\nWhere windows overlap, values add. What lands on padding is dropped.",
        CHOICES,
        col2im_input,
        ReferenceBackend().col2im,
        lambda backend, cols, window: backend().col2im(cols, window),
        is_sum=True,
    ),
)


# Max pooling


def pool_input(**settings: Any) -> Arguments:
    window = window_of(settings, windows.pooling)
    x = batch_of(settings, *window.input_size)
    mixed = np.random.default_rng(0).integers(-1, 2, x.shape)
    x[...] = {"rising": x, "equal": 1, "falling": -x, "mixed": mixed}[settings["values"]]
    x *= settings["scale"]
    return {"x": x, "window": window}


def pool_grad_input(**settings: Any) -> Arguments:
    arguments = pool_input(**settings)
    return {**arguments, "grad": batch_of(settings, *arguments["window"].output_size) + 9}


def run_max_pool(backend: type, x: Array, window: Window, result: str = "maxima") -> Any:
    return exercise.one_of(backend().max_pool(x, window), ["maxima", "argmax"], result)


def run_max_pool_grad(backend: type, x: Array, window: Window, grad: Array) -> Any:
    def col2im(kernels: Any, cols: Array, window: Window) -> Any:
        needed = *grad.shape[:2], window.cells, *window.output_size
        if cols.shape[2:] != needed[2:] or cols.size != math.prod(needed):
            raise Mistake(f"col2im got {cols.shape}, and needs (N, C, K, oH, oW) = {needed}.")
        return super(checked, kernels).col2im(cols, window)

    checked: Any = type("Checked", (backend,), {"col2im": col2im})
    return checked().max_pool_grad(grad, run_max_pool(backend, x, window, "argmax"), window)


def run_argmax(backend: type, x: Array, window: Window) -> Array:
    """The argmax indices as int64, since any integer dtype will do."""
    winners = np.asarray(run_max_pool(backend, x, window, "argmax"))
    return winners.astype(np.int64) if winners.dtype.kind in "iu" else winners


def pool_check(title: str, rule: str, build: Callable[..., Arguments], run: Any) -> Check:
    choices = {**CHOICES, "values": ("rising", "equal", "falling", "mixed"), "scale": (1, 1e30)}
    hints = {"scale": "It is right on small values. Only -np.inf lies below every pixel."}
    return Check(title, rule, choices, build, partial(run, ReferenceBackend), run, hints)


MAX_POOL = kernel_exercise(
    ["max_pool", "max_pool_grad"],
    pool_check(
        "the maxima",
        "Each result is the largest real pixel of its window. Padding never wins.",
        pool_input,
        run_max_pool,
    ),
    pool_check(
        "the gradient (max_pool, then max_pool_grad)",
        "A window's first maximum, row by row, takes its whole gradient.\n"
        "A pixel that wins several windows gets their sum.",
        pool_grad_input,
        run_max_pool_grad,
    ),
    pool_check(
        "the argmax indices",
        "An argmax is the number of a kernel offset: i * kW + j.",
        pool_input,
        run_argmax,
    ),
)


# The blocked convolution


def conv_input(**settings: Any) -> Arguments:
    window, filters, dtype = window_of(settings), settings["filters"], settings["dtype"]
    weight_shape = filters, settings["channels"], *window.kernel_size
    return {
        "x": batch_of(settings, *window.input_size),
        "weight": exercise.counting(weight_shape, dtype, start=10),
        "bias": 100 * exercise.counting([filters], dtype) if settings["bias"] else None,
        "window": window,
        "block": settings["block"],
    }


def run_conv(backend: type, block: int, **arguments: Any) -> Any:
    kernels = backend()
    kernels.block = block
    return kernels.conv(*arguments.values(), 1)


def run_conv_counted(backend: type, **arguments: Any) -> Array:
    """Like `run_conv`, and insists on the way that the result is reached."""
    products = []

    def matmul(_: Any, a: Array, b: Array) -> Array:
        products.append((a.shape, b.shape))
        return a @ b

    y = run_conv(type("Counted", (backend,), {"matmul": matmul}), **arguments)
    blocks = ceil_div(len(arguments["x"]), arguments["block"])
    if len(products) != blocks or any(len(a) != 2 or len(b) != 2 for a, b in products):
        raise Mistake(
            f"Each block needs one call of self.matmul on two matrices, so {blocks} here. "
            f"The calls had these shapes: {products}."
        )
    if not y.transpose(0, 2, 3, 1).flags.c_contiguous:
        raise Mistake(
            "The result is not channels-last in memory. "
            "Fill an array of shape (N, oH, oW, F), and return a transposed view of it."
        )
    return y


def conv_check(title: str, run: Callable[..., Any]) -> Check:
    rule = "A row of the matrix and a column of the filters must list (kH, kW, C) in one order."
    choices = {**CHOICES, "filters": SIZES, "bias": (False, True), "block": (1, 2)}
    hints = {
        "bias": "It is right without a bias. That is added once to each window, for each filter.",
        "block": "It is right with blocks of one image. The last block may be short.",
    }
    return Check(title, rule, choices, conv_input, partial(run_conv, ReferenceBackend), run, hints)


BLOCKED_CONV = kernel_exercise(
    ["conv"],
    conv_check("conv", run_conv),
    conv_check("the blocking and memory order", run_conv_counted),
)
