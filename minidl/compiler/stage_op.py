"""A stage on the tape."""

from collections.abc import Sequence
from typing import Any

from minidl.backend.base import fresh
from minidl.compiler.stages import Stage
from minidl.core import engine
from minidl.core.engine import BackwardPass, Op
from minidl.core.kernels import Array
from minidl.core.tensor import Tensor


class CompiledStage(Op):
    """One call of a stage. It holds what the forward program keeps for the backward program."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.num_aux = len(stage.outputs) - len(stage.given) + len(stage.watched)

    def forward(self, *arrays: Array) -> tuple[Array, ...]:
        stage = self.stage
        results, count = stage.run_forward(arrays), len(stage.outputs)
        self.kept = results[count:]
        return *results[:count], *[results[stage.outputs.index(y)] for y in stage.watched]

    def backward(self, grad: Any, *saved: Tensor) -> Any:
        stage, grads = self.stage, grad if isinstance(grad, tuple) else (grad,)
        if engine.grad_mode.is_enabled:
            return self._backward_op_by_op(grads, saved[: len(stage.inputs)])
        auxiliary = [*stage.outputs[len(stage.given) :], *stage.watched]
        tensors = dict(zip([*stage.variables, *auxiliary], saved, strict=True))
        tensors.update(zip(stage.given, grads, strict=True))
        kept = dict(zip(stage.kept, self.kept, strict=True))
        if stage.run_backward:
            arrays = stage.run_backward(
                [kept[x] if x in kept else tensors[x]._data for x in stage.backward.inputs]
            )
            for x, array in zip(stage.backward.outputs, arrays, strict=True):
                tensors[x] = Tensor.wrap(array)
                if not x.per_image and array.flags.c_contiguous:
                    fresh[id(array)] = array
        return [x and tensors[x] for x in stage.grads]

    def _backward_op_by_op(self, grads: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
        """For a second derivative, run the stage's ops again, and backpropagate through them."""
        # Copies are nodes of their own, even if one input was computed from another.
        values = {value: x.copy() for value, x in zip(self.stage.inputs, inputs, strict=True)}
        nodes = {value: x.node for value, x in values.items()}
        for node in self.stage.nodes:
            output = node.function(*[values[value] for value in node.inputs])
            results = output if isinstance(output, tuple) else [output]
            values.update(zip(node.results, results, strict=True))
        start: dict[Any, Tensor] = {
            values[y].node: g for y, g in zip(self.stage.results, grads, strict=False)
        }
        targets = [node for node in nodes.values() if node is not None]
        totals: dict[Any, Tensor] = BackwardPass(start, targets, create_graph=True).run()
        return [totals.pop(nodes[value], None) for value in self.stage.inputs]
