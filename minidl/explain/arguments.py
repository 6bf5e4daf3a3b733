"""The model that a report is asked about."""

from minidl import dtypes
from minidl.nn.module import Module


def check_model(caller: str, model: object) -> None:
    """Refuse anything but a Module."""
    if not isinstance(model, Module):
        raise TypeError(f"{caller}: expected an instance of nn.Module, got {model!r}")


def dtype_and_device(model: Module) -> tuple[dtypes.DType, str | None]:
    """Those of the model's first float tensor; if it has none, float32 on the active device."""
    for _, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.dtype.kind == "f":
            return tensor.dtype, tensor.device
    return dtypes.FLOAT32, None
