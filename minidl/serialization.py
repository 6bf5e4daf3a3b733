"""Named tensors to and from safetensors files. Nothing is ever pickled."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.files import atomic_write
from minidl.tensor import Operand, Tensor

_KEY_ORDER = "minidl.key_order"  # the format itself does not keep it

_DTYPES = {
    "BOOL": "?",
    **{f"I{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
}


def save(
    tensors: Mapping[str, Operand],
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write named Tensors or arrays, such as a `state_dict`, to a safetensors file.

    The write is atomic: if it fails, a file that was at `path` stays whole.
    """
    import safetensors.numpy

    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"save: expected a dict of tensors, got {type(tensors).__name__}. "
            "For a model, pass model.state_dict()"
        )
    arrays = {}
    for name, value in tensors.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise TypeError(f"save: {name!r} cannot name a tensor")
        try:
            # A Tensor's copy is in row-major order. safetensors would scramble any other.
            arrays[name] = Tensor(value, device="cpu").data
        except (TypeError, ValueError) as error:
            raise TypeError(f"save: {name!r} is not an array of numbers: {error}") from error
    header = {**(metadata or {}), _KEY_ORDER: json.dumps(list(arrays))}
    content = safetensors.numpy.save(arrays, header)
    with atomic_write(Path(path)) as file:
        file.write(content)


def load(path: str | os.PathLike[str], device: str | None = None) -> dict[str, Tensor]:
    """Read a safetensors file into Tensors on `device`, by default the active one.

    bfloat16, which NumPy lacks, is widened to float32 without loss.
    """
    return load_with_metadata(path, device)[0]


def load_with_metadata(
    path: str | os.PathLike[str], device: str | None = None
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Like `load`, but also return the text that was saved as `metadata`."""
    import safetensors

    content = Path(path).read_bytes()
    try:
        entries = dict(safetensors.deserialize(content))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        is_pickle = content.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04", b"\x80\x05"))
        cause = "it is a zip or pickle file, which minidl never opens" if is_pickle else error
        raise ValueError(f"{path} is not a whole safetensors file: {cause}") from error

    header_size = int.from_bytes(content[:8], "little")
    metadata = json.loads(content[8 : 8 + header_size]).get("__metadata__") or {}
    saved_order = [name for name in json.loads(metadata.pop(_KEY_ORDER, "[]")) if name in entries]
    names = dict.fromkeys([*saved_order, *sorted(entries)])
    arrays = {name: _decode(path, name, entries[name]) for name in names}
    return {name: Tensor(array, device=device) for name, array in arrays.items()}, metadata


def _decode(path: str | os.PathLike[str], name: str, entry: dict[str, Any]) -> NDArray[Any]:
    if entry["dtype"] == "BF16":  # the upper half of a float32
        flat = (np.frombuffer(entry["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
    elif entry["dtype"] in _DTYPES:
        flat = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]])
    else:
        raise TypeError(f"{path}: {name!r} has dtype {entry['dtype']}, which minidl cannot hold")
    return flat.reshape(entry["shape"])
