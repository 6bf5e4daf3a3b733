"""The inputs of the kernel exercises: a batch of images, and the windows on it."""

from typing import Any

import numpy as np

from minidl import window as windows
from minidl.backend import Array
from minidl.course.exercise import Arguments, counting
from minidl.course.search import Settings
from minidl.window import Window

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
