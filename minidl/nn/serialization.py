"""Tensors, and dicts of them, to and from safetensors files. Nothing is ever pickled."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl._support.files import atomic_write
from minidl.core import Tensor

_KEY_ORDER = "minidl.key_order"  # the format itself does not keep it
_STRUCTURE = "minidl.structure"  # JSON for all that is no tensor

_DTYPES = {
    "BOOL": "?",
    **{f"I{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
}


def save(
    tensors: Mapping[Any, Any],
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a `state_dict`, of a model, an optimiser or a schedule, to a safetensors file.

    `tensors` may also be dicts, lists and tuples of those, with numbers, text and None among them.
    In a dict of nothing but named numbers and arrays, every value is saved as a tensor. The write
    is atomic: if it fails, a file that was at `path` stays whole.
    """
    import safetensors.numpy

    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"save: expected a dict, got {type(tensors).__name__}. For a model, pass "
            "model.state_dict()"
        )
    arrays = _as_arrays(tensors)
    if arrays is None:
        arrays = {}
        metadata = {**(metadata or {}), _STRUCTURE: json.dumps(pack(tensors, "", arrays))}
    header = {**(metadata or {}), _KEY_ORDER: json.dumps(list(arrays))}
    content = safetensors.numpy.save(arrays, header)
    with atomic_write(Path(path)) as file:
        size = int.from_bytes(content[:8], "little")
        file.write(content[:8] + _in_one_order(content[8 : 8 + size]))
        file.write(memoryview(content)[8 + size :])


def _in_one_order(header: bytes) -> bytes:
    """safetensors shuffles the metadata, but equal content should give equal files."""
    entries = json.loads(header)
    entries["__metadata__"] = dict(sorted(entries["__metadata__"].items()))
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False)
    return text.encode().ljust(len(header))


def _as_arrays(tensors: Mapping[Any, Any]) -> dict[str, NDArray[Any]] | None:
    """Each value as an array, if the file needs to hold nothing else."""
    if not all(isinstance(name, str) and name != "__metadata__" for name in tensors):
        return None
    try:
        # A Tensor's copy is in row-major order. safetensors would scramble any other.
        return {name: Tensor(value, device="cpu").data for name, value in tensors.items()}
    except (TypeError, ValueError, OverflowError):
        return None


def pack(value: Any, name: str, arrays: dict[str, NDArray[Any]]) -> Any:
    """The structure of `value`. Its tensors go into `arrays`, under their dotted names."""

    def inner(key: Any, item: Any) -> Any:
        return pack(item, f"{name}.{key}" if name else str(key), arrays)

    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[inner(key, key), inner(key, item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [inner(index, item) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    try:
        array = Tensor(value, device="cpu").data
    except (TypeError, ValueError) as error:
        fix = "Pass its state_dict()" if hasattr(value, "state_dict") else str(error)
        raise TypeError(f"save: cannot hold {name!r}, a {type(value).__name__}. {fix}") from error
    while name in arrays or name == "__metadata__":  # {"a.b": x} and {"a": {"b": y}} would clash
        name += "_"
    arrays[name] = array
    return {"tensor": name}


def unpack(structure: Any, tensors: dict[str, Tensor]) -> Any:
    """The value that `pack` took apart."""
    match structure:
        case {"tensor": name}:
            return tensors[name]
        case {"dict": pairs}:
            return dict(unpack(pairs, tensors))
        case {"tuple": items}:
            return tuple(unpack(items, tensors))
        case list():
            return [unpack(item, tensors) for item in structure]
    return structure


def load(path: str | os.PathLike[str], device: str | None = None) -> dict[Any, Any]:
    """Read what `save` wrote, or any safetensors file. Tensors go on `device`, or the active one.

    bfloat16, which NumPy lacks, is widened to float32 without loss.
    """
    return load_with_metadata(path, device)[0]


def load_with_metadata(
    path: str | os.PathLike[str], device: str | None = None
) -> tuple[dict[Any, Any], dict[str, str]]:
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
    tensors = {name: Tensor(array, device=device) for name, array in arrays.items()}
    if _STRUCTURE not in metadata:
        return tensors, metadata
    try:
        return dict(unpack(json.loads(metadata.pop(_STRUCTURE)), tensors)), metadata
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its structure cannot be read ({error!r})") from error


def _decode(path: str | os.PathLike[str], name: str, entry: dict[str, Any]) -> NDArray[Any]:
    if entry["dtype"] == "BF16":  # the upper half of a float32
        flat = (np.frombuffer(entry["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
    elif entry["dtype"] in _DTYPES:
        flat = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]])
    else:
        raise TypeError(f"{path}: {name!r} has dtype {entry['dtype']}, which minidl cannot hold")
    return flat.reshape(entry["shape"])
