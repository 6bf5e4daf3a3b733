"""`detect_anomaly`: stop at the first NaN or infinity."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from minidl._support.containers import WeakIdDict
from minidl.compiler.tracer import SourceLine, users_line
from minidl.core import Array, BackwardStep, Observer, Record, Tensor


@contextlib.contextmanager
def detect_anomaly(*, allow_infinity: bool = False) -> Iterator[None]:
    """Raise a RuntimeError that names the op and the source line of the first NaN or infinity.

    It checks each result and each gradient that this thread computes inside the `with` block.
    `allow_infinity` is for code that means it, such as a mask of `-inf` before a softmax.

    >>> with minidl.detect_anomaly():
    ...     minidl.tensor([1.0, -1.0]).log()  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    RuntimeError: Log made NaN in the forward pass: 1 of 2 elements, the first at index (1,)...
    """
    with _Detector(allow_infinity), np.errstate(all="ignore"):  # NumPy's warning would say less
        yield


class _Detector(Observer):
    def __init__(self, allow_infinity: bool) -> None:
        self._allow_infinity = allow_infinity
        self._sources: WeakIdDict[SourceLine] = WeakIdDict()  # by op

    def on_forward(self, record: Record, inputs: Sequence[Tensor], result: Tensor) -> None:
        self._sources[record.op] = users_line()
        if self._is_bad(result):
            operands = {f"input {index}": tensor for index, tensor in enumerate(inputs)}
            raise self._error(record, "in the forward pass", result, operands)

    def on_backward(self, step: BackwardStep) -> None:
        record = step.record
        for index, grad in enumerate(step.input_grads):
            if grad is not None and self._is_bad(grad):
                operands = {"incoming gradient": step.grad}
                for position, tensor in enumerate(record.saved):
                    saves = record.op.saves if record.op else None
                    if saves == "result" or (saves == "inputs" and position < len(record.sources)):
                        operands["result" if saves == "result" else f"input {position}"] = tensor
                where = f"in the backward pass, in the gradient of input {index}"
                raise self._error(record, where, grad, operands)

    def _bad_elements(self, tensor: Tensor) -> Array:
        xp = tensor.backend.xp
        return xp.isnan(tensor.data) if self._allow_infinity else ~xp.isfinite(tensor.data)

    def _is_bad(self, tensor: Tensor) -> bool:
        return tensor.dtype.kind == "f" and bool(self._bad_elements(tensor).any())

    def _error(
        self, record: Record, where: str, tensor: Tensor, operands: dict[str, Tensor]
    ) -> RuntimeError:
        bad = tensor.backend.to_host(self._bad_elements(tensor))
        first = tuple(map(int, np.unravel_index(bad.argmax(), bad.shape)))
        kind = "NaN" if np.isnan(tensor.numpy()[first]) else "infinity"
        culprits = [name for name, operand in operands.items() if self._is_bad(operand)]
        headline = f"{record.name} {'passed on' if culprits else 'made'} {kind} {where}"
        if tensor.ndim:
            headline += f": {bad.sum()} of {bad.size} elements, the first at index {first}"

        source = self._sources.get(record.op)
        if source is None:
            lines = [headline, "Its forward pass ran outside detect_anomaly, so it has no line"]
        else:
            lines = [headline, f"at {source.file}:{source.line}  {source.code}".rstrip()]
        lines += [f"{name}: {_described(operand)}" for name, operand in operands.items()]
        if culprits:
            lines.append(
                f"Its {culprits[0]} was not finite to begin with. Check the data, the weights "
                "and whatever ran before this block"
            )
        return RuntimeError("\n  ".join(lines))


def _described(tensor: Tensor) -> str:
    values = tensor.numpy().astype(np.float64)
    if values.ndim == 0:
        return f"{values:.4g}"
    parts = [f"shape {values.shape}"]
    if (numbers := values[~np.isnan(values)]).size:
        parts.append(f"from {numbers.min():.4g} to {numbers.max():.4g}")
    if numbers.size < values.size:
        parts.append(f"{values.size - numbers.size} NaN")
    return ", ".join(parts)
