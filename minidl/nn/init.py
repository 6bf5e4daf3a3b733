"""Initial values. Each function fills a tensor in place, off the tape, and returns it.

A weight is `(outputs, inputs, *kernel)`. Its fan-in is `inputs` times the kernel's cells, and its
fan-out `outputs` times them.
"""

import math
import statistics

import numpy as np
from numpy.typing import ArrayLike

from minidl.core import Tensor, rng
from minidl.nn.functional import checks

__all__ = ["constant_", "normal_", "ones_", "orthogonal_", "trunc_normal_", "uniform_", "zeros_"]
__all__ += ["calculate_gain", "kaiming_normal_", "kaiming_uniform_"]
__all__ += ["xavier_normal_", "xavier_uniform_"]

_GAINS = {"linear": 1.0, "sigmoid": 1.0, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill a tensor of any shape with `val`."""
    return _fill(_checked("constant_", tensor, "biuf"), checks.number("constant_", "val", val))


def zeros_(tensor: Tensor) -> Tensor:
    """Fill a tensor of any shape with zeros."""
    return _fill(_checked("zeros_", tensor, "biuf"), 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill a tensor of any shape with ones."""
    return _fill(_checked("ones_", tensor, "biuf"), 1)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Fill a tensor of any shape with numbers drawn evenly from `a` to `b`."""
    if checks.number("uniform_", "a", a) > checks.number("uniform_", "b", b):
        raise ValueError(f"uniform_: a must not be above b, got {a} and {b}")
    return _fill(tensor, rng.generator().uniform(a, b, _checked("uniform_", tensor).shape))


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Fill a tensor of any shape from the normal distribution with `mean` and `std`."""
    if checks.number("normal_", "std", std) < 0:
        raise ValueError(f"normal_: std must not be negative, got {std}")
    shape, mean = _checked("normal_", tensor).shape, checks.number("normal_", "mean", mean)
    return _fill(tensor, rng.generator().normal(mean, std, shape))


def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Tensor:
    """As `normal_`, with `mean` and `std`, but only with values from `a` to `b`."""
    op = "trunc_normal_"
    if not (checks.number(op, "std", std) > 0 and a < b):
        raise ValueError(f"{op}: std must be positive and a below b, got std={std}, a={a}, b={b}")
    # Draw evenly between the ends' quantiles. Those near 0 are more exact than those near 1.
    sign = -1 if a > mean else 1
    ends = sorted(math.erfc(-sign * (end - mean) / (std * math.sqrt(2))) / 2 for end in (a, b))
    if ends[0] == ends[1]:
        raise ValueError(f"{op}: a={a} and b={b} are too far from mean={mean} for std={std}")
    quantiles = rng.generator().uniform(ends[0], ends[1], _checked(op, tensor).shape)
    inverse = np.vectorize(statistics.NormalDist().inv_cdf, otypes=[float])
    deviations = inverse(quantiles.clip(1e-300, 1 - 1e-16))
    return _fill(tensor, (mean + sign * std * deviations).clip(a, b))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Uniform, with variance `2 * gain**2 / (fan_in + fan_out)`. Glorot and Bengio (2010)."""
    bound = math.sqrt(3) * _xavier_std("xavier_uniform_", tensor, gain)
    return uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Normal, with variance `2 * gain**2 / (fan_in + fan_out)`. Glorot and Bengio (2010)."""
    return normal_(tensor, 0, _xavier_std("xavier_normal_", tensor, gain))


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Uniform, with variance `calculate_gain(nonlinearity, a)**2 / fan`. He et al. (2015).

    `mode="fan_in"` keeps the activations' variance, and "fan_out" the gradients'.
    """
    bound = math.sqrt(3) * _kaiming_std("kaiming_uniform_", tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Normal, with the variance that `kaiming_uniform_` has for `a`, `mode` and `nonlinearity`."""
    return normal_(tensor, 0, _kaiming_std("kaiming_normal_", tensor, a, mode, nonlinearity))


def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """`gain` times a random matrix `(outputs, rest)` whose rows, or columns, are orthonormal.

    Saxe et al. (2014).
    """
    columns, _ = _fans("orthogonal_", tensor)
    rows = len(tensor)
    q, r = np.linalg.qr(rng.generator().normal(size=(max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))  # or QR's convention would favour some directions
    q *= checks.number("orthogonal_", "gain", gain)
    return _fill(tensor, (q.T if rows < columns else q).reshape(tensor.shape))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights that makes up for how much `nonlinearity` shrinks its input.

    It is "linear", a convolution such as "conv2d", "sigmoid", "tanh", "relu", "selu" or
    "leaky_relu", whose slope is `param`.
    """
    if nonlinearity == "leaky_relu":
        slope = 0.01 if param is None else checks.number("calculate_gain", "the slope", param)
        return math.sqrt(2 / (1 + slope**2))
    if nonlinearity in [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in "123"]:
        return 1.0
    if nonlinearity not in tuple(_GAINS):
        known = ", ".join([*_GAINS, "leaky_relu", "conv2d"])
        raise ValueError(f"calculate_gain: nonlinearity is one of {known}, got {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _xavier_std(op: str, tensor: Tensor, gain: float) -> float:
    return abs(checks.number(op, "gain", gain)) * math.sqrt(2 / max(sum(_fans(op, tensor)), 1))


def _kaiming_std(op: str, tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f'{op}: mode must be "fan_in" or "fan_out", got {mode!r}')
    fan_in, fan_out = _fans(op, tensor)
    fan = fan_in if mode == "fan_in" else fan_out
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fan, 1))


def _fans(op: str, tensor: Tensor) -> tuple[int, int]:
    if _checked(op, tensor).ndim < 2:
        raise ValueError(f"{op}: needs a weight with two axes or more, got shape {tensor.shape}")
    outputs, inputs, *kernel = tensor.shape
    return inputs * math.prod(kernel), outputs * math.prod(kernel)


def _checked(op: str, tensor: Tensor, kinds: str = "f") -> Tensor:
    if not isinstance(tensor, Tensor):
        got = type(tensor).__name__
        raise TypeError(f"{op}: expected a Tensor, such as layer.weight, got {got}")
    if tensor.dtype.kind not in kinds:
        raise TypeError(f"{op}: draws floats, but the tensor holds {tensor.dtype}")
    return tensor


def _fill(tensor: Tensor, values: ArrayLike) -> Tensor:
    tensor.data[...] = Tensor(values, tensor.dtype, device=tensor.device).data
    tensor.note_write()
    return tensor
