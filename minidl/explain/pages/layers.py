"""The page that follows one image through a model: filters, feature maps, gradients, Grad-CAM."""

import base64
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl import nn
from minidl.core import Operand, Tensor, is_integer
from minidl.core.functions import tensor
from minidl.core.grad import grad
from minidl.data import DataLoader, Dataset
from minidl.explain.pages.operators import json_number
from minidl.explain.pages.page import Page, build
from minidl.explain.recorder import ForwardCall, dtype_and_device, trial
from minidl.nn import functional as F
from minidl.nn.convolution import Conv, ConvTranspose
from minidl.nn.functional.checks import is_channels_last
from minidl.training.metrics import scores_in

MAX_SIDE = 256  # of the image

# Of a larger layer, the page shows the first few, and says so.
MAX_CHANNELS = 64
MAX_KERNELS = 16  # of one filter, which has a kernel for each input channel
MAX_UNITS = 512
ELEMENT_BUDGET = 1_000_000  # for the feature maps of all layers together


def model(
    model: nn.Module,
    image: Operand,
    *,
    class_names: Sequence[str] | None = None,
    label: int | None = None,
    target: int | None = None,
    title: str = "Inside the model",
) -> Page:
    """A page with a classifier's filters, and one image's feature maps, gradients and Grad-CAM.

    `image` is uint8 `(H, W)` or `(H, W, C)`, or floats as the model takes them, less the batch
    axis: `(C, H, W)`. A side is at most 256. `label` is its true class, if known. The gradients are
    those of the score of class `target`, by default the predicted one. The model is left as it was.
    """
    x = _batch_of_one(model, image)
    with trial(model) as recorder:
        scores = scores_in(model.eval()(x))
        names = _class_names(scores, class_names)
        predicted = int(scores.argmax().item())
        target = predicted if target is None else _checked_class("target", target, names)
        # A Sequential only hands on its last layer's result. A residual block makes its own.
        makers: dict[Tensor, ForwardCall] = {}
        for call in recorder.module_calls:
            for y in call.outputs:
                if y.requires_grad and y is not x:
                    makers.setdefault(y, call)
        grads = grad(scores[0, target], [x, *makers])

    budget = ELEMENT_BUDGET // (len(makers) + 1)
    first = next((call.module for call in makers.values() if isinstance(call.module, Conv)), None)
    channels_last = first is not None and _format_of(first) and x.shape[-1] == first.in_channels
    picture = _maps(x, grads[0], channels_last, budget=None)
    layers = [{"name": "input", "kind": "Image", **picture}]
    for (output, call), gradient in zip(makers.items(), grads[1:], strict=True):
        module = call.module
        # A layer with no format of its own, such as ReLU, keeps that of the layer before it.
        channels_last = _format_of(module, default=channels_last)
        layers.append(
            {
                "name": call.name or "output",
                "kind": type(module).__name__,
                "call": repr(module) if isinstance(module, nn.Layer) else None,
                "filters": _filters(module, picture["values"]["fullShape"]),
                "cams": _class_activation_maps(output, gradient, channels_last),
                **_maps(output, gradient, channels_last, budget),
            }
        )
    data = {
        "classes": names,
        "probabilities": list(map(json_number, F.softmax(scores, -1).numpy()[0].tolist())),
        "predicted": predicted,
        "target": target,
        "label": None if label is None else _checked_class("label", label, names),
        "layers": layers,
    }
    return build(title, data, "model.css", ["pictures.js", "model.js"])


def _batch_of_one(model: nn.Module, image: Operand) -> Tensor:
    shape = np.shape(image)
    if len(shape) not in (2, 3) or not 0 < min(shape) <= max(shape) <= MAX_SIDE:
        raise ValueError(
            f"model: expected one image, with two or three axes of 1 to {MAX_SIDE} pixels, "
            f"got shape {shape}"
        )
    array = image.numpy() if isinstance(image, Tensor) else np.asarray(image)
    batch, _ = next(iter(DataLoader(Dataset(array[None], [0]), 1)))
    dtype, device = dtype_and_device("model", model)
    return tensor(batch.numpy(), dtype, requires_grad=True, device=device)


def _class_names(scores: Any, class_names: Sequence[str] | None) -> list[str]:
    if not isinstance(scores, Tensor) or scores.ndim != 2 or len(scores) != 1:
        got = f"shape {scores.shape}" if isinstance(scores, Tensor) else type(scores).__name__
        raise ValueError(f"model: expected the model to return scores (1, classes), got {got}")
    names = range(scores.shape[1]) if class_names is None else class_names
    if len(names) != scores.shape[1]:
        raise ValueError(f"model: got {len(names)} class names for {scores.shape[1]} scores")
    return list(map(str, names))


def _checked_class(name: str, value: int, names: list[str]) -> int:
    if not is_integer(value) or not 0 <= value < len(names):
        raise ValueError(f"model: {name} must be a class from 0 to {len(names) - 1}, got {value!r}")
    return int(value)


def _format_of(module: object, default: bool = False) -> bool:
    data_format = getattr(module, "data_format", None)
    return default if data_format is None else is_channels_last("model", data_format)


def _maps(x: Tensor, gradient: Tensor, channels_last: bool, budget: int | None) -> dict[str, Any]:
    """One result and its gradient as `(C, H, W)` maps, or else as a flat list of units."""

    def packed(array: NDArray[Any]) -> dict[str, Any]:
        if array.ndim not in (3, 4) or len(array) != 1:
            return _packed(array.ravel(), MAX_UNITS)
        if array.ndim == 4:
            array = np.moveaxis(array[0], -1, 0) if channels_last else array[0]
        affordable = MAX_CHANNELS if budget is None else budget // math.prod(array.shape[1:])
        return _packed(array, min(max(affordable, 1), MAX_CHANNELS))

    return {"shape": x.shape, "values": packed(x.numpy()), "gradient": packed(gradient.numpy())}


def _class_activation_maps(maps: Tensor, gradient: Tensor, channels_last: bool) -> dict[str, Any]:
    """The evidence for the class at each position, as `(1, H, W)`. Empty without spatial axes.

    Grad-CAM (Selvaraju et al., 2017) weights each map by its mean gradient. That mean loses what a
    dense layer makes of each position, so HiResCAM (Draelos and Carin, 2020) leaves it out.
    """
    if maps.ndim != 4 or len(maps) != 1:
        return {}
    channel_axis = -1 if channels_last else 0
    values, grads = (np.moveaxis(x.numpy()[0], channel_axis, 0) for x in (maps, gradient))
    if values[0].size == 1:
        return {}
    weights = {"Grad-CAM": grads.mean(axis=(1, 2), keepdims=True), "HiResCAM": grads}
    return {
        name: _packed(np.maximum((weight * values).sum(axis=0, keepdims=True), 0))
        for name, weight in weights.items()
    }


def _filters(module: object, image_shape: tuple[int, ...]) -> dict[str, Any] | None:
    """A layer's weights as pictures, `(filters, input channels, height, width)`, or None."""
    if isinstance(module, Conv) and module.weight.ndim == 4:
        weight = module.weight.numpy()
        if isinstance(module, ConvTranspose):  # stored as (C, F / groups, kH, kW)
            by_group = weight.reshape(module.groups, -1, *weight.shape[1:]).swapaxes(1, 2)
            weight = by_group.reshape(-1, *by_group.shape[2:])
    elif isinstance(module, nn.Linear) and module.weight.shape[1] == math.prod(image_shape):
        weight = module.weight.numpy().reshape(-1, *image_shape)  # a template for each unit
    else:
        return None
    return _packed(weight, MAX_CHANNELS, MAX_KERNELS)


def _packed(array: NDArray[Any], *limits: int) -> dict[str, Any]:
    """The start of `array`, up to `limits` along its first axes, as float32 in base64."""
    shown = array[tuple(map(slice, limits))]
    return {
        "shape": shown.shape,
        "fullShape": array.shape,
        "base64": base64.b64encode(shown.astype("<f4").tobytes()).decode(),
    }
