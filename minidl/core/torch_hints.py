"""Errors that answer PyTorch's spellings with ours. None of those spellings starts to work.

Under each owner in `NAMES`, a key is one or more of PyTorch's names, and its value says what to
write. docs/pytorch.md shows the same table.
"""

import functools
import inspect
import re
from collections.abc import Callable, Collection
from typing import Any, Final, NoReturn, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# `x` is a Tensor, `model` a Module, and `F` is `nn.functional`.
NAMES: Final = {
    "x": {
        "view view_as reshape_as unflatten": "`x.reshape(2, -1)`",
        "permute movedim": "`x.transpose(0, 2, 3, 1)`",
        "t mT": "`x.swapaxes(-1, -2)`",
        "unsqueeze": "`minidl.expand_dims(x, 0)` or `x[None]`",
        "expand expand_as": "`x.broadcast_to(shape)`",
        "contiguous": "`x` itself, since every op takes any memory order",
        "clone": "`x.copy()`",
        "dim ndimension": "`x.ndim`",
        "numel nelement": "`x.size`",
        "float double half long int bool type type_as": '`x.astype("float32")`, or another dtype',
        "cuda cpu": '`x.to("cuda")` or `x.to("cpu")`',
        "is_cuda": '`x.device == "cuda"`',
        "requires_grad_": "`x.requires_grad = True`",
        "grad_fn is_leaf": "`x.record`, which is None for a leaf",
        "clamp clamp_ clamp_min clamp_max": "`x.clip(low, high)`",
        "pow square rsqrt reciprocal": "`x ** 2`, or another power",
        "add sub mul div neg": "`x + y`, `x - y`, `x * y`, `x / y`",
        "add_ sub_ mul_ div_": "`x += y` and its kin, under `minidl.no_grad()` for a weight",
        "eq ne lt le gt ge": "`x == y`, `x < y` and their kin",
        "mm bmm dot matmul": "`x @ y`",
        "amax amin": "`x.max(axis)` or `x.min(axis)`",
        "masked_fill masked_fill_": "`minidl.where(mask, value, x)`",
        "gather": "`minidl.take_along_axis(x, indices, axis)`",
        "index_select masked_select narrow": "`x[:, indices]`, `x[mask]` or a slice",
        "chunk split unbind": "`minidl.split(x, sections, axis)`",
        "repeat_interleave": "`minidl.repeat(x, repeats, axis)`",
        "repeat tile": "`minidl.concatenate([x] * repeats, axis)`",
        "copy_ fill_ zero_": "`x[...] = values`, under `minidl.no_grad()` for a weight",
        "normal_ uniform_": "`nn.init.normal_(x)` or `nn.init.uniform_(x)`",
        "new_zeros new_ones new_full": "`minidl.zeros(shape, dtype=x.dtype, device=x.device)`",
    },
    "model": {
        "cuda cpu": '`model.to("cuda")` or `model.to("cpu")`',
        "float double half": '`model.astype("float64")`, or another dtype',
        "register_buffer": "`self.name = tensor`, which makes a buffer",
        "register_parameter add_module": "`self.name = value`",
        "buffers": "`model.named_buffers()`",
        "requires_grad_": "`model.freeze()` or `model.unfreeze()`",
    },
    "minidl": {
        "cat concat hstack vstack": "`minidl.concatenate(tensors, axis)`",
        "from_numpy as_tensor FloatTensor LongTensor": "`minidl.tensor(array)`",
        "empty empty_like": "`minidl.zeros(shape)` or `minidl.zeros_like(x)`",
        "rand_like": "`minidl.rand(x.shape)`",
        "float float32 float64 long int64 bool uint8": 'a dtype\'s name, such as `"float32"`',
        "device": '`"cpu"` or `"cuda"`',
        "cuda": '`"cupy" in minidl.available_backends()`, and `minidl.set_backend("cupy")`',
        "inference_mode": "`minidl.no_grad()`",
        "utils": "`minidl.data.DataLoader` and `minidl.data.Dataset`",
    },
    "nn": {
        "CrossEntropyLoss": "`F.cross_entropy(scores, labels)`",
        "NLLLoss": "`F.nll_loss(log_probabilities, labels)`",
        "MSELoss": "`F.mse_loss(prediction, target)`",
        "L1Loss": "`F.l1_loss(prediction, target)`",
        "SmoothL1Loss": "`F.smooth_l1_loss(prediction, target)`",
        "HuberLoss": "`F.huber_loss(prediction, target)`",
        "KLDivLoss": "`F.kl_div(log_probabilities, target)`",
        "BCELoss": "`F.binary_cross_entropy(probabilities, target)`",
        "BCEWithLogitsLoss": "`F.binary_cross_entropy_with_logits(scores, target)`",
        "Upsample UpsamplingNearest2d UpsamplingBilinear2d": "`nn.UpSampling2D(2, mode)`",
        "ZeroPad2d ReflectionPad2d ReplicationPad2d": "a convolution's `padding_mode`",
        "PixelUnshuffle": "`F.pixel_unshuffle(x, 2)`",
        "ModuleList ModuleDict ParameterList ParameterDict": "a plain list or dict",
        "utils": "`optim.clip_grad_norm(parameters, max_norm)`",
    },
    "F": {
        "pad": "`minidl.pad(x, widths)`, with a pair for each axis, from the first on",
        "unfold fold": "`F.im2col(x, kernel_size)` or `F.col2im(cols, size, kernel_size)`",
        "upsample": "`F.interpolate(x, size)`",
    },
    "optim": {"lr_scheduler": "`optim.StepLR` and its kin", "swa_utils": "`optim.EMA(model)`"},
}

# Each is answered by the functions and layers that lack it, and have the argument that follows.
ARGUMENTS: Final = {
    "dim": "axis",
    "dims": "axis",
    "keepdim": "keepdims",
    "start_dim": "start_axis",
    "end_dim": "end_axis",
    "unbiased": "ddof",
    "correction": "ddof",
    "count_include_pad": "exclusive",
}
ADVICE: Final = {
    "unbiased": "`ddof=1`",
    "correction": "`ddof=1`",
    "count_include_pad": "`exclusive=False` to count the padding",
}

IN_PLACE_ADVICE: Final = "the same without it. `minidl.compile` fuses activations"

# PyTorch's methods that are functions here
FUNCTIONS: Final = {
    "F": "relu sigmoid softmax log_softmax",
    "minidl": "argsort ceil cumprod cumsum flip floor isfinite isnan log1p logsumexp norm prod "
    "roll round sign sort topk",
}


def missing_attribute(instance: object, owner: type, name: str, called: str) -> Any:
    """The `__getattr__` of `owner`, which is `called` "x" or "model" in the table."""
    inherited = getattr(super(owner, instance), "__getattr__", None)  # from a user's mixin
    try:  # Looking again keeps the real error of a property, which Python has thrown away.
        return inherited(name) if inherited else object.__getattribute__(instance, name)
    except AttributeError as error:
        if ours := _advice(called, name):
            raise AttributeError(_message(str(error), ours)) from None
        raise


def missing_name(module: str, name: str, called: str, ours: Collection[str] = ()) -> NoReturn:
    """The `__getattr__` of `module`, which has the names `ours`, and is `called` so above."""
    advice = _advice(called, name)
    if called == "minidl":  # many of PyTorch's functions are methods here
        is_method = name in ours and not name.startswith("_")
        advice = advice or _advice("x", name) or (f"`x.{name}(...)`" if is_method else "")
    elif re.search(r"[123]d$", name):  # nn.Conv2d is nn.Conv2D, and F.conv3d is F.conv
        found = [other for other in (name[:-1] + "D", name[:-2]) if other in ours]
        advice = advice or (f"`{called}.{found[0]}`" if found else "")
    problem = f"module {module!r} has no attribute {name!r}"
    raise AttributeError(_message(problem, advice) if advice else problem) from None


def with_hints(function: Function) -> Function:
    """Decorate `function`, so that `dim=`, `inplace=` and their kin get an error that helps."""
    parameters = inspect.signature(function).parameters
    advice = {
        theirs: ADVICE.get(theirs, f"`{ours}=`")
        for theirs, ours in ARGUMENTS.items()
        if ours in parameters
    } or {"inplace": IN_PLACE_ADVICE}

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for theirs in kwargs:
            if theirs in advice:
                name = function.__name__.replace("__init__", "") or type(args[0]).__name__
                raise TypeError(_message(f"{name} has no argument {theirs!r}", advice[theirs]))
        return function(*args, **kwargs)

    return cast(Function, checked)


@functools.lru_cache(maxsize=256)  # `hasattr` asks too
def _advice(called: str, name: str) -> str:
    for names, ours in NAMES[called].items():
        if name in names.split():
            return ours
    for home, names in FUNCTIONS.items() if called == "x" else ():
        if name in names.split():
            return f"`F.{name}(x)`" if home == "F" else f"`minidl.{name}(x, ...)`"
    return ""


def _message(problem: str, ours: str) -> str:
    note = " (F is minidl.nn.functional)" if re.search(r"\bF\.", ours) else ""
    return f"{problem}. In minidl, write {ours}{note}"
