"""The exercises in which the learner writes a kernel. The reference backend is the oracle."""

from collections.abc import Callable
from typing import Any

import numpy as np

import minidl
from minidl.backend.reference import ReferenceBackend
from minidl.core import window as windows
from minidl.core.kernels import Array
from minidl.core.window import Window, ceil_div
from minidl.course.exercise import Arguments, Check, Exercise, Mistake, Settings, counting, kind_of

AXIS_KNOBS = {
    "windows": (1, 2, 3),
    "kernel": (1, 2, 3),
    "stride": (1, 2, 3),
    "dilation": (1, 2),
    "before": (0, 1, 2),
    "after": (0, 1),
    "spare": (0, 1),  # elements beyond the last window
}
KNOBS: dict[str, Any] = {
    **{f"{name} {axis}": values for axis in "WH" for name, values in AXIS_KNOBS.items()},
    "channels": (1, 2, 3),
    "batch": (1, 2, 3),
    "dtype": ("float32", "float64"),
    "order": ("C", "F"),  # in memory: a kernel must take any strides
}
POOL_KNOBS = {**KNOBS, "values": ("rising", "equal", "falling", "mixed")}
IM2COL_KNOBS = {**KNOBS, "pad_value": (0, -1)}
CONV_KNOBS = {**KNOBS, "filters": (1, 2, 3), "bias": (False, True), "block": (1, 2)}


def window_of(settings: Settings, pooling: bool = False) -> Window | None:
    """The windows that the knobs describe, or None if there are no such windows."""
    count, kernel, stride, dilation, before, after, spare = (
        np.array([settings[f"{name} H"], settings[f"{name} W"]]) for name in AXIS_KNOBS
    )
    size = (count - 1) * stride + (kernel - 1) * dilation + 1 + spare - before - after
    padding = np.stack([before, after], axis=1).tolist()
    make = windows.pooling if pooling else windows.sliding
    try:
        return make(
            "check", size.tolist(), kernel.tolist(), stride.tolist(), padding, dilation.tolist()
        )
    except ValueError:
        return None


def batch_of(settings: Settings, *shape: int, start: int = 1) -> Array:
    """A counting array of shape `(N, C, *shape)`."""
    array = counting((settings["batch"], settings["channels"], *shape), settings["dtype"], start)
    return array.copy(order=settings["order"])


def im2col_input(settings: Settings) -> Arguments | None:
    if (window := window_of(settings)) is None:
        return None
    x = batch_of(settings, *window.input_size)
    return {"x": x, "window": window, "pad_value": settings["pad_value"]}


def col2im_input(settings: Settings) -> Arguments | None:
    if (window := window_of(settings)) is None:
        return None
    return {"cols": batch_of(settings, window.cells, *window.output_size), "window": window}


def pool_input(settings: Settings) -> Arguments | None:
    if (window := window_of(settings, pooling=True)) is None:
        return None
    x = batch_of(settings, *window.input_size)
    mixed = np.random.default_rng(0).integers(-1, 2, x.shape)
    x[...] = {"rising": x, "equal": 1, "falling": -x, "mixed": mixed}[settings["values"]]
    return {"x": x, "window": window}


def pool_grad_input(settings: Settings) -> Arguments | None:
    if (arguments := pool_input(settings)) is None:
        return None
    return {**arguments, "grad": batch_of(settings, *arguments["window"].output_size, start=10)}


def conv_input(settings: Settings) -> Arguments | None:
    if (window := window_of(settings)) is None:
        return None
    filters, dtype = settings["filters"], settings["dtype"]
    return {
        "x": batch_of(settings, *window.input_size),
        "weight": counting((filters, settings["channels"], *window.kernel_size), dtype, start=10),
        "bias": 100 * counting([filters], dtype) if settings["bias"] else None,
        "window": window,
        "block": settings["block"],
    }


ORACLE = ReferenceBackend()
POSITION = (
    "Along each axis, kernel offset k of window o lies on o * stride + k * dilation - before."
)


def as_backend(answer: type) -> dict[str, Any]:
    return {"backend": answer()}


# Chapters 3 and 4

IM2COL = Exercise(
    "MyBackend",
    minidl.Backend,
    ["im2col"],
    [
        Check(
            "im2col",
            f"{POSITION}\nOutside the image it holds pad_value. Cells count row by row.",
            IM2COL_KNOBS,
            im2col_input,
            ORACLE.im2col,
            lambda backend, x, window, pad_value: backend().im2col(x, window, pad_value),
        )
    ],
    as_backend,
    borrowed=["im2col"],
)

COL2IM = Exercise(
    "MyBackend",
    minidl.Backend,
    ["col2im"],
    [
        Check(
            "col2im",
            f"{POSITION}\nWhere windows overlap, values add. What lands on padding is dropped.",
            KNOBS,
            col2im_input,
            ORACLE.col2im,
            lambda backend, cols, window: backend().col2im(cols, window),
        )
    ],
    as_backend,
    borrowed=["col2im"],
)


# Chapter 5


def run_max_pool(backend: type, x: Array, window: Window) -> tuple[Any, Any]:
    result = backend().max_pool(x, window)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise Mistake(f"max_pool returned {kind_of(result)}, not the pair (maxima, argmax).")
    return result


def run_max_pool_grad(backend: type, x: Array, window: Window, grad: Array) -> Any:
    return backend().max_pool_grad(grad, run_max_pool(backend, x, window)[1], window)


def run_argmax(backend: type, x: Array, window: Window) -> Array:
    """The argmax indices as int64, since any integer dtype will do."""
    winners = np.asarray(run_max_pool(backend, x, window)[1])
    return winners.astype(np.int64) if winners.dtype.kind in "iu" else winners


MAX_POOL = Exercise(
    "MyBackend",
    minidl.Backend,
    ["max_pool", "max_pool_grad"],
    [
        Check(
            "the maxima",
            "Each result is the largest real pixel of its window. Padding never wins.",
            POOL_KNOBS,
            pool_input,
            lambda x, window: ORACLE.max_pool(x, window)[0],
            lambda backend, x, window: run_max_pool(backend, x, window)[0],
        ),
        Check(
            "the gradient (max_pool, then max_pool_grad)",
            "A window's first maximum, row by row, takes its whole gradient.\n"
            "A pixel that wins several windows gets their sum.",
            POOL_KNOBS,
            pool_grad_input,
            lambda **arguments: run_max_pool_grad(ReferenceBackend, **arguments),
            run_max_pool_grad,
        ),
        Check(
            "the argmax indices",
            "An argmax is the number of a kernel offset: i * kW + j.",
            POOL_KNOBS,
            pool_input,
            lambda x, window: run_argmax(ReferenceBackend, x, window),
            run_argmax,
        ),
    ],
    as_backend,
    borrowed=["max_pool", "max_pool_grad"],
)


# Chapter 6


def expected_conv(x: Array, weight: Array, bias: Array, window: Window, block: int) -> Array:
    return ORACLE.conv(x, weight, bias, window, 1)


def run_conv(
    backend: type, x: Array, weight: Array, bias: Array, window: Window, block: int
) -> Any:
    kernels = backend()
    kernels.block = block
    return kernels.conv(x, weight, bias, window, 1)


def run_conv_watched(backend: type, **arguments: Any) -> Array:
    """Like `run_conv`, and insists on the way that the result is reached."""
    products = []

    def matmul(_: Any, a: Array, b: Array) -> Array:
        products.append((a.shape, b.shape))
        return a @ b

    y = run_conv(type("Watched", (backend,), {"matmul": matmul}), **arguments)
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
    return Check(title, rule, CONV_KNOBS, conv_input, expected_conv, run)


BLOCKED_CONV = Exercise(
    "MyBackend",
    minidl.Backend,
    ["conv"],
    [conv_check("conv", run_conv), conv_check("the blocking and memory order", run_conv_watched)],
    as_backend,
    borrowed=["conv"],
)
