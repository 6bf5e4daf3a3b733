"""The backward pass of a list of calls, as more calls.

This is `core/engine.py` once more, but it runs when the plan is made: it goes through the calls in
reverse, and where the tape would compute a gradient, it writes down the call that will.
"""

from collections.abc import Collection, Sequence
from typing import Any

from minidl.backend.program import Call, Variable

# Kernels that are each other's gradient
_ADJOINT = {"sum_pool": "spread", "spread": "sum_pool"}


class Backward:
    """`calls` turn the gradients in `given` into those of the `wanted` variables, in `grads`."""

    def __init__(
        self, forward: Sequence[Call], wanted: Collection[Variable], given: dict[Variable, Variable]
    ) -> None:
        self.calls: list[Call] = []
        self.grads = dict(given)
        self._maker = {y: call for call in forward for y in call.outputs}
        self._wanted = set(wanted)
        for call in forward:
            if self._wanted.intersection(call.inputs):
                self._wanted.update(call.outputs)
        for call in reversed(forward):
            if call.outputs[0] in self.grads:
                self._go_back(call, self.grads[call.outputs[0]])

    def _go_back(self, call: Call, grad: Variable) -> None:
        (x, *others), y, settings = call.inputs, call.outputs[0], dict(call.settings)
        if settings.pop("relu", False) or call.kernel == "relu":
            grad = self._emit("relu_grad", [grad, y], y)
        match call.kernel:
            case "conv":
                settings["is_sparse"] = self._is_from_max_pool(grad)
                self._send(others[0], "conv_weight_grad", [x, grad], settings)
                self._send_to_bias(others[1:], grad)
                self._send(x, "conv_input_grad", [grad, others[0]], settings)
            case "conv_input_grad":
                self._send(others[0], "conv_weight_grad", [grad, x], settings)
                self._send(x, "conv", [grad, others[0]], settings)
            case "linear":
                self._send(others[0], "linear_weight_grad", [x, grad])
                self._send_to_bias(others[1:], grad)
                self._send(x, "linear_input_grad", [grad, others[0]])
            case "max_pool":
                self._send_to_bias(others, grad)
                self._send(x, "max_pool_grad", [grad, call.outputs[1]], settings)
            case "sum_pool" | "spread":
                self._send(x, _ADJOINT[call.kernel], [grad], settings)
            case "reshape":
                self._send(x, "reshape", [grad], {"shape": x.shape})
            case "mix_offsets":
                transposed = {"matrix": settings["matrix"].T, "shape": x.shape}
                self._send(x, "mix_offsets", [grad], transposed)
            case "add" | "relu":
                for operand in call.inputs:
                    self._add(operand, grad)
            case "add_bias":
                self._send_to_bias(others, grad)
                self._add(x, grad)
            case "batch_norm":
                self._batch_norm(grad, *call.inputs)
            case "activation":
                self._send(x, "activation_grad", [grad, x], settings)
            case "concatenate":
                start = 0
                for part in call.inputs:
                    stop = start + part.shape[1]
                    self._send(part, "slice_channels", [grad], {"start": start, "stop": stop})
                    start = stop
            case "group_norm":
                x_grad, *by_image = [Variable(n, True) for n in (x.shape, *[x.shape[:2]] * 2)]
                inputs = [grad, x, others[0]]
                self.calls.append(Call("group_norm_grad", inputs, [x_grad, *by_image], settings))
                self._add(x, x_grad)
                for weight, terms in zip(others, by_image, strict=True):
                    self._send(weight, "channel_sums", [terms])

    def _batch_norm(
        self, grad: Variable, x: Variable, mean: Variable, scale: Variable, bias: Variable
    ) -> None:
        weight, inverse_std = self._maker[scale].inputs[1], self._maker[scale].outputs[0]
        sums = [Variable(mean.shape, False), Variable(mean.shape, False)]
        is_from_batch = mean in self._maker
        if is_from_batch or self._wanted.intersection([weight, bias]):
            self.calls.append(Call("batch_norm_sums", [grad, x, mean, inverse_std], sums))
            self._add(weight, sums[0])
            self._add(bias, sums[1])
        if is_from_batch:
            self._send(x, "batch_norm_grad", [grad, x, mean, inverse_std, scale, *sums])
        else:
            self._send(x, "fixed_batch_norm_grad", [grad, scale])

    def _is_from_max_pool(self, grad: Variable) -> bool:
        """Then most of it is zero."""
        makers = [call for call in self.calls if call.outputs[0] is grad]
        return any(
            c.kernel == "max_pool_grad" and grad.size >= 3 * c.inputs[0].size for c in makers
        )

    def _send_to_bias(self, biases: list[Variable], grad: Variable) -> None:
        for bias in biases:
            self._send(bias, "channel_sums", [grad])

    def _send(self, x: Variable, kernel: str, inputs: list[Variable], settings: Any = None) -> None:
        if x in self._wanted:
            self._add(x, self._emit(kernel, inputs, x, settings))

    def _add(self, x: Variable, grad: Variable) -> None:
        """A value that was used several times gets the sum of its gradient contributions."""
        if x in self._wanted:
            self.grads[x] = self._emit("add", [self.grads[x], grad], x) if x in self.grads else grad

    def _emit(
        self, kernel: str, inputs: list[Variable], like: Variable, settings: Any = None
    ) -> Variable:
        result = Variable(like.shape, like.per_image, f"d{like.name}")
        self.calls.append(Call(kernel, inputs, [result], settings or {}))
        return result
