"""Pretrained weights: finding them, fitting them into a model, and the input that they expect."""

import contextlib
import json
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minidl import nn
from minidl._support.extras import require
from minidl.core import Shape, Tensor
from minidl.data.layout import first_few
from minidl.models.networks import Standardize
from minidl.nn import functional as F
from minidl.nn.serialization import load

IMAGENET_SHAPE = 3, 224, 224
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SMALLEST_SIDE = 64  # the large networks halve an image five times
MODEL_FILE, CONFIG_FILE = "model.safetensors", "config.json"
CONVERSION = (
    'python -c "import sys, torch, safetensors.torch as s; '
    "s.save_file(torch.load(sys.argv[1], 'cpu', weights_only=True), sys.argv[2])\""
)


@dataclass
class Weights:
    """The `tensors` from `source`, and timm's description of their input, if it came with them."""

    source: str
    tensors: dict[str, Tensor]
    config: dict[str, Any]

    def load_into(self, model: nn.Module, last_layer: nn.Module) -> bool:
        """Copy them into `model`. Returns whether its `last_layer` got any, as it alone need not.

        They may be for a part of `model`, or for a model that held it: "conv1.weight" also fills
        "backbone.conv1.weight", and the other way round.
        """
        own, errors = model._tensors(), []
        prefixes = {module: f"{name}." if name else "" for name, module in model.named_modules()}
        last = {prefixes[last_layer] + key for key in last_layer._tensors()}
        outer = dict.fromkeys(["", *(key.partition(".")[0] + "." for key in self.tensors)])
        for new, old in ((new, old) for new in prefixes.values() for old in outer):
            state = {new + k[len(old) :]: x for k, x in self.tensors.items() if k.startswith(old)}
            fitting = {k for k, x in state.items() if k in own and own[k].shape == x.shape}
            needed = [k for k, x in own.items() if isinstance(x, nn.Parameter) or k.startswith(new)]
            # Older files have no counters.
            unfilled = [k for k in needed if k not in fitting and "num_batches_tracked" not in k]
            unused = [key for key in state if key not in own]
            spare_layers = {key.rpartition(".")[0] for key in unused}  # their own last one, at most
            lacks_only_last = fitting - last and last.issuperset(unfilled) and len(spare_layers) < 2
            if lacks_only_last if unfilled else not unused:
                keys = fitting - last if unfilled else fitting
                model.load_state_dict({key: state[key] for key in keys}, strict=False)
                return not unfilled
            errors.append((len(fitting), unfilled, unused))
        _, unfilled, unused = max(errors, key=lambda error: error[0])
        raise ValueError(
            f"the weights {self.source} do not fit this model. Missing, or of another shape: "
            f"{first_few(unfilled) or 'none'}. Not in the model: {first_few(unused) or 'none'}"
        )


def read_weights(source: str | os.PathLike[str]) -> Weights:
    """From a safetensors file, a folder that holds model.safetensors, or a name on Hugging Face."""
    path = Path(source).expanduser()
    is_name = isinstance(source, str) and source.count("/") == 1 and source[0] not in "./~"
    is_local = path.suffix in (".safetensors", ".pt", ".pth", ".bin") or path.name.isdecimal()
    is_online = is_name and not (is_local or path.exists())
    if is_online or path.is_dir():
        path = _download(str(source), MODEL_FILE) if is_online else path / MODEL_FILE
    try:
        tensors = load(path, "cpu")
    except ValueError as error:
        if "pickle" not in str(error):
            raise
        files = shlex.join([str(path), str(path.with_suffix(".safetensors"))])
        raise ValueError(f"{error}. PyTorch converts a state_dict: {CONVERSION} {files}") from None
    if not all(isinstance(x, Tensor) for x in tensors.values()):
        raise ValueError(f"{path} holds more than a model's state_dict. Save that alone")
    config = {}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # it is none of timm's
        file = _download(str(source), CONFIG_FILE) if is_online else path.with_name(CONFIG_FILE)
        described = json.loads(file.read_bytes())
        config = described["pretrained_cfg"] | {"architecture": described["architecture"]}
    return Weights(str(source), tensors, config)


def _download(name: str, file: str) -> Path:
    """Only the first call needs the network."""
    hub = require("huggingface_hub", "hub", f"Fetching {name}")
    try:
        cached = hub.try_to_load_from_cache(name, file)
        return Path(cached if isinstance(cached, str) else hub.hf_hub_download(name, file))
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise FileNotFoundError(
            f"there is no file or folder {name}, and Hugging Face gave no {file} for it: {cause}"
        ) from error


class AsPhotograph(nn.Module):
    """Gives grey images `(N, 1, H, W)` three channels, and enlarges tiny ones."""

    def forward(self, x: Tensor) -> Tensor:
        _, *size = photograph_shape(x.shape[1:])
        if min(x.shape[2:]) < SMALLEST_SIDE:
            x = F.interpolate(x, size, mode="bilinear")
        return x.broadcast_to(len(x), 3, *size) if x.shape[1] == 1 else x


def photograph_shape(shape: Shape) -> Shape:
    """What AsPhotograph makes of an image of this `(C, H, W)`."""
    if shape[0] not in (1, 3):
        raise ValueError(f"this model takes grey or RGB images, but these are {shape}")
    side = min(*shape[1:], SMALLEST_SIDE)
    return 3, *(length * SMALLEST_SIDE // side for length in shape[1:])


def with_preprocessing(network: nn.Module) -> nn.Sequential:
    """`network` behind the layers that turn images from 0 to 1 into ImageNet's input."""
    return nn.Sequential(AsPhotograph(), Standardize(3, IMAGENET_MEAN, IMAGENET_STD), network)
